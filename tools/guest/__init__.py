"""Runs the tests on real NFS and Samba servers, in an emulated machine with a Debian kernel.

The guest needs neither KVM nor a network device: it sees this machine's files read-only, and its
servers listen on its own loopback. `packages` fetches, `machine` boots, `boot.sh` and `serve.sh`
run inside, and `suites` says what is run and reads what `record` wrote.
"""
