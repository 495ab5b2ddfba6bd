#!/usr/bin/env bash
# Puts a set of programs into the tool cache. It installs nothing on the machine itself.
#
#   node         the test node                     vm      the virtual machine's image
#   fence        Docker and NVIDIA's toolkit       torch   PyTorch
#   install      Helm, rpm, promtool, glibc 2.34   corpus  the files that a benchmark packs into layers
#   compat       older releases of containerd      lint    the linters
#   conformance  critest                           protoc  the protobuf compiler
set -euo pipefail
shopt -s inherit_errexit

readonly kubernetes_version=1.34.3 runc_version=1.4.1 golangci_version=2.12.2 docker_cli_version=29.5.2 helm_version=4.2.0 critest_version=1.34.0
readonly actionlint_version=1.7.12
readonly older_containerds=(containerd@v1.7.32 containerd/v2@v2.0.14 containerd/v2@v2.2.10)
readonly cache=${GPUGUARD_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/gpuguard}
readonly releases=${KUBERNETES_RELEASES:-https://dl.k8s.io/release}
here=$(dirname "$(realpath "$0")")

say() { echo "tools: $*" >&2; }

# once NAME COMMAND... runs the command unless it has succeeded since these
# scripts or the pinned modules last changed.
once() {
	local stamp=$cache/stamps/$1 wanted
	shift
	wanted=$(cat "$here"/*.sh "$here"/{.,docker,toolkit}/go.mod | sha256sum)
	if [[ ! -f $stamp || $(<"$stamp") != "$wanted" ]]; then
		"$@"
		echo "$wanted" >"$stamp"
	fi
}

# apt PROGRAM ARGS... runs apt-get or apt-cache with lists of the cache's own.
apt() {
	mkdir -p "$cache"/apt/{lists,archives}/partial
	"$1" -o Dir::State::Lists="$cache/apt/lists" -o Dir::Cache="$cache/apt" \
		-o APT::Sandbox::User=root -o Debug::NoLocking=1 "${@:2}"
}

# unpack_debs PACKAGE... unpacks packages, and those of their dependencies
# that the machine lacks, under $cache/debian.
unpack_debs() {
	say "fetching Debian's $*"
	apt apt-get -qq update
	apt apt-get -qq install --download-only --reinstall --no-install-recommends "$@" >/dev/null
	for deb in "$cache"/apt/archives/*.deb; do
		dpkg-deb --extract "$deb" "$cache/debian"
		rm "$deb"
	done
}

debian_for_node() {
	local packages=(docker.io containerd runc busybox-static containernetworking-plugins e2fsprogs etcd-server curl
		systemd libsystemd-shared dbus-daemon tini dumb-init)
	apt apt-get -qq update
	# From Debian 13 on, the client is a package of its own.
	if [[ -n $(apt apt-cache search --names-only '^docker-cli$') ]]; then
		packages+=(docker-cli)
	fi
	unpack_debs "${packages[@]}"
}

debian_for_lint() {
	unpack_debs shellcheck
	ln -sf "$cache/debian/usr/bin/shellcheck" "$cache/bin/"
}

# protoc needs Debian's libraries, so the cache gets a script that names their directories.
protoc() {
	unpack_debs protobuf-compiler
	printf '#!/usr/bin/env bash\nLD_LIBRARY_PATH=%q exec %q "$@"\n' "$(debian_libraries)" "$cache/debian/usr/bin/protoc" >"$cache/bin/protoc"
	chmod +x "$cache/bin/protoc"
}

# conda NAME PACKAGE... makes an environment of conda-forge's packages.
conda() {
	say "fetching conda-forge's ${*:2}"
	rm -rf "$cache/conda/$1"
	# micromamba lists its environments under HOME.
	HOME=$cache/conda micromamba create --quiet --yes --root-prefix "$cache/conda/root" \
		--prefix "$cache/conda/$1" --override-channels --channel conda-forge "${@:2}" >/dev/null
}

have() { command -v "$1" >/dev/null; }

containerd() {
	say "building containerd"
	CGO_ENABLED=0 go -C "$here" build -tags no_btrfs,no_devmapper,no_zfs,no_grpc -ldflags '-s -w' -o "$cache/bin/" \
		github.com/containerd/containerd/v2/cmd/containerd-shim-runc-v2
	CGO_ENABLED=0 go -C "$here" build -tags no_btrfs,no_devmapper,no_zfs -ldflags '-s -w' -o "$cache/bin/" \
		github.com/containerd/containerd/v2/cmd/{containerd,ctr}
}

toolkit() {
	say "building NVIDIA's container toolkit"
	CGO_ENABLED=1 go -C "$here/toolkit" build -ldflags '-s -w -extldflags=-Wl,-z,lazy' -o "$cache/toolkit/" tool
}

# current_docker is all static, so that its image needs no C library.
current_docker() {
	if ! have micromamba; then
		say "the current Docker's client comes from conda-forge, and this machine has no micromamba"
		return 1
	fi
	conda docker docker-cli="$docker_cli_version"
	install -D "$cache/conda/docker/bin/docker" "$cache/docker/docker"
	say "building the current dockerd"
	CGO_ENABLED=0 go -C "$here/docker" build -tags exclude_graphdriver_btrfs,exclude_graphdriver_zfs,no_libnftables,no_embedded_containerd \
		-ldflags '-s -w' -o "$cache/docker/" github.com/moby/moby/v2/cmd/dockerd
	CGO_ENABLED=1 go -C "$here/docker" build -tags netgo,osusergo -ldflags '-s -w -extldflags=-static' \
		-o "$cache/docker/" github.com/opencontainers/runc
}

# for_installer has glibc 2.34 from AlmaLinux 9, by way of conda-forge.
for_installer() {
	unpack_debs rpm prometheus
	if ! have micromamba; then
		say "Helm and the old glibc come from conda-forge, and this machine has no micromamba"
		return 1
	fi
	conda installer kubernetes-helm="$helm_version" "sysroot_linux-$(uname -m | sed s/x86_//)=2.34"
	ln -sf "$cache/conda/installer/bin/helm" "$cache/bin/"
}

# module_with PACKAGE@VERSION... prints the directory of a new module that can build packages and their tests.
module_with() {
	local module
	module=$(mktemp -d)
	go -C "$module" mod init tool
	go -C "$module" get -t "$@" 2> >(grep -v -e '^go: added ' -e '^go: downloading ' >&2)
	echo "$module"
}

older_containerd() {
	local release module commands
	for release in "${older_containerds[@]}"; do
		say "building $release"
		commands=github.com/containerd/${release%@*}/cmd
		module=$(module_with "$commands"/containerd{,-shim-runc-v2}@"${release#*@}")
		CGO_ENABLED=0 go -C "$module" build -tags no_btrfs,no_devmapper,no_zfs,no_aufs -ldflags '-s -w' -o "$cache/compat/${release#*@}/" \
			"$commands"/containerd{,-shim-runc-v2}
		rm -r "$module"
	done
}

critest() {
	local module package=sigs.k8s.io/cri-tools/cmd/critest
	say "building critest"
	module=$(module_with "$package@v$critest_version")
	CGO_ENABLED=0 go -C "$module" test -c -vet=off -ldflags '-s -w' -o "$cache/bin/critest" "$package"
	rm -r "$module"
}

vm() {
	unpack_debs qemu-system-x86 qemu-system-common qemu-system-data seabios debootstrap wget
	say "building the virtual machine's image"
	PATH=$PATH:$(printf '%s:' "$cache"/debian/{usr/,}{s,}bin)/usr/sbin LD_LIBRARY_PATH=$(debian_libraries) \
		DEBOOTSTRAP_DIR=$cache/debian/usr/share/debootstrap unshare --mount --pid --fork "$here/vm-image.sh" "$cache/vm"
}

corpus() {
	if ! have micromamba; then
		say "the benchmark's files come from conda-forge, and this machine has no micromamba"
		return 1
	fi
	conda python python=3.12 numpy scipy pandas pip
	conda libraries --no-deps mkl
	unpack_debs debootstrap wget
	say "making a Debian root"
	rm -rf --one-file-system "$cache/corpus"
	mkdir -p "$cache/corpus"
	# debootstrap makes mounts, so it runs in namespaces of its own.
	PATH=$PATH:$(printf '%s:' "$cache"/debian/{usr/,}{s,}bin)/usr/sbin LD_LIBRARY_PATH=$(debian_libraries) \
		DEBOOTSTRAP_DIR=$cache/debian/usr/share/debootstrap unshare --mount --pid --fork \
		debootstrap --variant=minbase bookworm "$cache/corpus/debian" ${DEBIAN_MIRROR:+"$DEBIAN_MIRROR"} >/dev/null
	# Published images have neither apt's cache nor its lists.
	find "$cache"/corpus/debian/var/{cache/apt,lib/apt/lists} -type f -delete
	ln -s ../conda/python ../conda/libraries "$cache/corpus/"
}

torch() {
	if ! have micromamba; then
		say "PyTorch comes from conda-forge, and this machine has no micromamba"
		return 1
	fi
	conda torch python=3.12 pytorch-cpu lightning transformers accelerate openmpi
	# In the same environment, Ray would require an older PyTorch.
	# Before raising the version, check that the test still keeps Ray from contacting outside addresses.
	conda ray python=3.12 ray-core=2.54
}

debian_libraries() { echo "$(printf '%s:' "$cache"/debian/{usr/,}lib/*-linux-gnu)/usr/lib"; }

download_release() {
	local url file=$cache/release/$1
	url=$releases/v$kubernetes_version/bin/linux/$(go env GOARCH)/$1
	say "downloading $url"
	mkdir -p "$cache/release"
	fetch "$url" >"$file"
	echo "$(fetch "$url.sha256") $file" | sha256sum --check --quiet
	chmod +x "$file"
}

fetch() {
	LD_LIBRARY_PATH=$(debian_libraries) "$cache/debian/usr/bin/curl" --fail --silent --show-error --location "$1"
}

kubernetes() {
	local name path
	for name in kubelet kube-apiserver kube-controller-manager kube-scheduler kubectl; do
		if have "$name"; then
			path=$(realpath "$(command -v "$name")")
		elif have micromamba; then
			once kubernetes conda kubernetes kubernetes-{node,server,client}="$kubernetes_version" runc="$runc_version"
			path=$cache/conda/kubernetes/bin/$name
			# Debian's runc, which the node uses otherwise, is much older.
			ln -sf "$cache/conda/kubernetes/bin/runc" "$cache/bin/"
		else
			once "$name" download_release "$name"
			path=$cache/release/$name
		fi
		ln -sf "$path" "$cache/bin/$name"
	done
}

# linter NAME VERSION GO-PACKAGE takes a linter from conda-forge, or builds it if there is no micromamba.
linter() {
	local name=$1 version=$2 package=$3
	rm -f "$cache/bin/$name"
	if have micromamba; then
		conda "$name" "$name=$version"
		ln -s "$cache/conda/$name/bin/$name" "$cache/bin/"
	else
		say "building $name"
		GOBIN=$cache/bin go install "$package@v$version"
	fi
}

if ! have apt-get; then
	say "the tools come from Debian's packages, and this machine has no apt-get"
	exit 1
fi
mkdir -p "$cache"/{bin,stamps}
exec 9>"$cache/install.lock"
flock 9

case ${1:-} in
node)
	once debian-node debian_for_node
	kubernetes
	once containerd containerd
	;;
fence)
	once toolkit toolkit
	once docker current_docker
	;;
install)
	once installer for_installer
	;;
compat)
	once compat older_containerd
	;;
conformance)
	once critest critest
	;;
vm)
	once vm vm
	;;
torch)
	once torch torch
	;;
corpus)
	once corpus corpus
	;;
lint)
	once debian-lint debian_for_lint
	once golangci-lint linter golangci-lint "$golangci_version" github.com/golangci/golangci-lint/v2/cmd/golangci-lint
	once actionlint linter actionlint "$actionlint_version" github.com/rhysd/actionlint/cmd/actionlint
	;;
protoc)
	once protoc protoc
	;;
*)
	say "usage: $0 node|fence|install|compat|conformance|vm|torch|corpus|lint|protoc"
	exit 2
	;;
esac
