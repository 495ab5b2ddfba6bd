#!/usr/bin/env bash
# Builds the virtual machine's disk, kernel and initrd in the directory given.
# It makes mounts, so install.sh runs it in namespaces of its own.
set -euo pipefail

readonly out=$1 root=$1/root
# Debian 12's systemd can still boot on cgroup v1.
readonly suite=bookworm
readonly packages=systemd,systemd-sysv,dbus,udev,kmod,linux-image-amd64,initramfs-tools

rm -rf "$out"
mkdir -p "$root"
debootstrap --variant=minbase --include="$packages" "$suite" "$root" ${DEBIAN_MIRROR:+"$DEBIAN_MIRROR"} >"$out/debootstrap.log" ||
	{ tail "$out/debootstrap.log" >&2; exit 1; }

mkdir "$root/mnt/exchange"
cat >"$root/etc/systemd/system/tests.service" <<'UNIT'
[Unit]
Description=gpuguard's tests
# Like a shim, it lives until the last sweep of a shutdown.
DefaultDependencies=no
After=basic.target dbus.service systemd-logind.service

[Service]
ExecStartPre=mount -t 9p -o trans=virtio,cache=mmap,msize=512000 exchange /mnt/exchange
ExecStart=sh /mnt/exchange/script
ExecStopPost=systemctl poweroff --force --force
StandardOutput=file:/dev/ttyS1
KillSignal=SIGKILL
TasksMax=infinity
OOMPolicy=continue
UNIT
ln -s ../tests.service "$root/etc/systemd/system/multi-user.target.wants/"

cp -L "$root"/{vmlinuz,initrd.img} "$out"
mke2fs -q -t ext4 -d "$root" "$out/root.img" 8G
rm -rf --one-file-system "$root"
