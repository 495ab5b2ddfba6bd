#!/usr/bin/env bash
# Writes a deb, an rpm, a tarball and the files of the installer's image to DIST,
# for each architecture that this machine has a C compiler for. Run it through "make package".
set -euo pipefail
shopt -s inherit_errexit
umask 022

readonly nfpm_version=2.48.0
# This is RHEL 9's glibc. Ubuntu 22.04 has a newer glibc.
readonly oldest_glibc=2.34
readonly -A triplets=([amd64]=x86_64-linux-gnu [arm64]=aarch64-linux-gnu)

native=$(go env GOHOSTARCH)
mkdir -p "${DIST:?run this through make package}"
dist=$(realpath "$DIST")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
SOURCE_DATE_EPOCH=${SOURCE_DATE_EPOCH:-$(git log -1 --format=%ct 2>/dev/null || date +%s)}
export SOURCE_DATE_EPOCH

say() { echo "package: $*" >&2; }

# package_version turns the output of git describe into a version that dpkg and rpm sort correctly.
package_version() {
	if [[ $VERSION =~ ^v?[0-9]+\.[0-9]+ ]]; then
		sed -E 's/^v//; s/-dirty$/+dirty/; s/-([0-9]+)-g/+\1.g/; s/-/~/; s/[^A-Za-z0-9.+~]/./g' <<<"$VERSION"
	else
		echo "0.0.0~$(date -u -d "@$SOURCE_DATE_EPOCH" +%Y%m%d%H%M%S).${VERSION//[^A-Za-z0-9]/.}"
	fi
}

check_glibc() {
	local needed
	needed=$(readelf --version-info "$1" | grep -oP 'GLIBC_\K[0-9.]+' | sort -V | tail -n 1)
	if ! printf '%s\n' "$needed" "$oldest_glibc" | sort -V -C; then
		say "gpuguard would need glibc $needed, and RHEL 9 has $oldest_glibc; build on Debian 12, Ubuntu 22.04 or RHEL 9"
		return 1
	fi
}

package() {
	local arch=$1 cc=$2 dir=$work/$1 format
	GOARCH=$arch CC=$cc make --silent install installer VERSION="$VERSION" BINDIR="$dir/bin" DESTDIR="$dir/root" PREFIX=/usr \
		NATIVE_GPUGUARD="$work/$native/bin/gpuguard"
	check_glibc "$dir/bin/gpuguard"
	cp -r packaging/nfpm.yaml packaging/scripts "$dir"
	for format in deb rpm; do
		(cd "$dir" && ARCH=$arch "$nfpm" package --packager "$format" --target "$dist" >/dev/null)
	done
	# The tarball has no entries for directories, so unpacking it changes no directory's mode or owner.
	(cd "$dir/root/usr" && find . -type f -printf '%P\n' | sort |
		tar --create --gzip --owner=0 --group=0 --numeric-owner --mtime="@$SOURCE_DATE_EPOCH" --files-from=- \
			--file "$dist/gpuguard-$PACKAGE_VERSION-linux-$arch.tar.gz")
	rm -rf "$dist/image/$arch"
	mkdir -p "$dist/image/$arch/payload"
	cp "$dir/bin/gpuguard-installer" "$dist/image/$arch/"
	cp -r "$dir/root/usr/bin" "$dir/root/usr/lib" "$dist/image/$arch/payload/"
}

nfpm=$GPUGUARD_CACHE/nfpm-$nfpm_version/nfpm
if [[ ! -x $nfpm ]]; then
	say "building nfpm"
	CGO_ENABLED=0 GOBIN=$(dirname "$nfpm") go install "github.com/goreleaser/nfpm/v2/cmd/nfpm@v$nfpm_version"
fi
PACKAGE_VERSION=$(package_version)
export PACKAGE_VERSION

# The native build comes first, because its binary prints the shell completion for the cross builds.
package "$native" "$(go env CC)"
for arch in ${CROSS_ARCHES-${!triplets[@]}}; do
	if [[ $arch == "$native" ]]; then
		continue
	elif command -v "${triplets[$arch]}-gcc" >/dev/null; then
		package "$arch" "${triplets[$arch]}-gcc"
	else
		say "leaving out $arch: there is no ${triplets[$arch]}-gcc"
	fi
done
cp packaging/image/Dockerfile "$dist/image/"
(cd "$dist" && sha256sum gpuguard[-_]"$PACKAGE_VERSION"[-_]* | tee SHA256SUMS)
