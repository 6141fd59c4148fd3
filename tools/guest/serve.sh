# Runs in the guest: starts the servers that tests/origins/servers.py mounts.
set -e
export PATH=/usr/sbin:/usr/bin HOME=/root LANG=C.UTF-8 TMPDIR=/scratch
mount -t proc none /proc
mount -t sysfs none /sys
mount -t devtmpfs none /dev
mkdir -p /dev/shm /scratch
ln -s /proc/self/fd /dev/fd
for folder in /dev/shm /run /srv; do mount -t tmpfs none $folder; done
busybox ip link set lo up
busybox hostname localhost
echo '127.0.0.1 localhost' >/etc/hosts
modprobe -a autofs4 fuse ext4 loop virtio_blk
chmod 666 /dev/fuse

mkdir /srv/ext4 /srv/squashed /srv/btrfs
mount -o nobarrier /dev/vda /scratch
chmod 1777 /scratch
mount -o nobarrier /dev/vdb /srv/ext4
mount -t tmpfs none /srv/squashed

serve_nfs() {
    modprobe -a nfsd nfsv3 nfsv4 btrfs
    mkfs.btrfs -q --nodiscard /dev/vdc >/dev/null
    mount -o nobarrier /dev/vdc /srv/btrfs
    mkdir -p /var/lib/nfs/sm /var/lib/nfs/sm.bak /var/lib/nfs/v4recovery /run/rpcbind
    touch /var/lib/nfs/etab /var/lib/nfs/rmtab
    echo '_rpc:x:40001:65534::/run/rpcbind:/bin/false' >>/etc/passwd
    mount -t nfsd none /proc/fs/nfsd
    cat >/etc/exports <<END
/srv 127.0.0.1(ro,no_subtree_check,no_root_squash,fsid=0)
/srv/ext4 127.0.0.1(rw,async,no_subtree_check,no_root_squash,crossmnt)
/srv/btrfs 127.0.0.1(rw,async,no_subtree_check,no_root_squash)
/srv/squashed 127.0.0.1(rw,async,no_subtree_check,root_squash,fsid=2)
END
    rpcbind
    rpc.statd --no-notify
    exportfs -r
    rpc.mountd
    rpc.nfsd --grace-time 10 4
    echo Y >/proc/fs/nfsd/v4_end_grace || true
}

serve_samba() {
    modprobe -a cifs nls_utf8
    mkdir -p /etc/samba /var/lib/samba/private /var/log/samba /var/cache/samba /run/samba
    cat >/etc/samba/smb.conf <<END
[global]
interfaces = 127.0.0.1
bind interfaces only = yes
map to guest = bad user
load printers = no
disable spoolss = yes
[ext4]
path = /srv/ext4
guest ok = yes
read only = no
force user = root
END
    smbd --daemon
    until grep -q ':01BD ' /proc/net/tcp; do sleep 0.2; done
}

. /job/servers.sh
