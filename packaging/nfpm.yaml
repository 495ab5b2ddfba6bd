# packaging/build.sh runs nfpm beside "root", which "make install" has filled.
name: gpuguard
arch: ${ARCH}
version: ${PACKAGE_VERSION}
version_schema: none
section: admin
maintainer: The gpuguard maintainers
license: Apache-2.0
description: |
  containerd shim that makes a shared GPU node safe
  It fences each pod's GPUs, reserves disk space before a pull, and gives a
  job time to save when it is evicted or preempted. The package changes no
  setting of containerd or kubelet: run "gpuguard install" for that.

# The packages do not depend on containerd, because k3s and other distributions bring their own containerd.
overrides:
  deb:
    depends: ["libc6 (>= 2.34)"]
  rpm:
    depends: ["glibc >= 2.34"]

# Single files, so that an rpm owns none of the system's directories.
contents:
  - {src: root/usr/bin/*, dst: /usr/bin/}
  - {src: root/usr/lib/systemd/system/*, dst: /usr/lib/systemd/system/}
  - {src: root/usr/share/bash-completion/completions/*, dst: /usr/share/bash-completion/completions/}
  - {src: root/usr/share/fish/vendor_completions.d/*, dst: /usr/share/fish/vendor_completions.d/}
  - {src: root/usr/share/zsh/site-functions/*, dst: /usr/share/zsh/vendor-completions/, packager: deb}
  - {src: root/usr/share/zsh/site-functions/*, dst: /usr/share/zsh/site-functions/, packager: rpm}
  - {dst: /usr/share/gpuguard, type: dir}
  - {src: root/usr/share/gpuguard/*, dst: /usr/share/gpuguard/}
  # Debian's policy puts the licence in this file.
  - {dst: /usr/share/doc/gpuguard, type: dir}
  - {src: root/usr/share/doc/gpuguard/copyright, dst: /usr/share/doc/gpuguard/copyright}
  - {dst: /etc/gpuguard, type: dir}
  - {src: root/usr/share/gpuguard/config.toml, dst: /etc/gpuguard/config.toml, type: config|noreplace}

scripts:
  postinstall: scripts/postinstall.sh
  preremove: scripts/preremove.sh
  postremove: scripts/postremove.sh
