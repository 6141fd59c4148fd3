#!/busybox sh
# The guest's first process. Makes a root of the host's files, the servers and a scratch layer.
set -e
/busybox mkdir -p /bin /host /upper /root
/busybox --install -s /bin
. /settings
for module in /modules/*; do insmod "$module"; done
mount -t 9p -o ro,trans=virtio,version=9p2000.L,msize=512000,cache=loose host /host
mount -t 9p -o ro,trans=virtio,version=9p2000.L,msize=512000,cache=loose servers /servers
mount -t tmpfs none /upper
mkdir /upper/files /upper/work
mount -t overlay -o lowerdir=/servers:/host,upperdir=/upper/files,workdir=/upper/work root /root
mkdir -p /root/usr/lib/modules /root/job
mount --bind "/host$KERNEL/usr/lib/modules" /root/usr/lib/modules
mount -t 9p -o trans=virtio,version=9p2000.L job /root/job
exec switch_root /root /bin/sh -c \
    'trap "busybox poweroff -f" EXIT; . /job/serve.sh; set +e; sh /job/job.sh; sync -f /job'
