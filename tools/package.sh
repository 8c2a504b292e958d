#!/usr/bin/env bash
# Writes a relocatable archive, or a wheel, to FOLDER (default dist): the programs, the in-process
# library with its Python package, the SDK libraries that they load, and those libraries' notices.
# It needs only glibc 2.28 from the host. Run it through Bazel; see BUILD.bazel.
set -euo pipefail

out=${1:-dist}
[[ $out == /* ]] || out=${QUANTD_WORKING_DIRECTORY:-$BUILD_WORKING_DIRECTORY}/$out
patchelf=$(readlink -f ../sdk/bin/patchelf)
sdk=${patchelf%/bin/patchelf}
stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT
root=$stage/$PACKAGE_NAME
mkdir -p "$out" "$root/bin" "$root/lib"

add() {
  install -m 755 "$1" "$2"
  "$sdk/bin/x86_64-conda-linux-gnu-strip" --strip-unneeded "$2"
  # shellcheck disable=SC2016 # The loader expands $ORIGIN.
  "$patchelf" --force-rpath --set-rpath '$ORIGIN/../lib' "$2"
}

read -ra programs <<<"$PACKAGE_PROGRAMS"
for program in "${programs[@]}"; do
  add "$program" "$root/bin/${program##*/}"
done
ldd "${programs[@]}" | awk -v sdk="$sdk/" 'index($3, sdk) == 1 { print $3 }' | sort -u >"$stage/list"
mapfile -t bundled <"$stage/list"
for library in "${bundled[@]}"; do
  add "$library" "$root/lib/${library##*/}"
done
if [[ -z ${PACKAGE_WHEEL:-} ]]; then
  # For an image whose base has no certificates.
  install -D -m 644 -t "$root/share" "$sdk/ssl/cacert.pem"
  bundled+=("$sdk/ssl/cacert.pem")
fi
../hub/python -I tools/notices.py "$root/notices" "$sdk" ../sdk/nvml_include/nvml.h "${bundled[@]}"

read -ra files <<<"LICENSE NOTICE ${PACKAGE_FILES:-}"
cp --dereference --parents "${files[@]}" "$root"
install -D -m 644 kernels/c/quantd.h "$root/include/quantd.h"
install -D -m 644 -t "$root/python/quantd" client/python/src/quantd/*.{py,binpb,typed}
install -D -m 644 -t "$root/python/quantd/_model" client/python/src/quantd/_model/*.py
install -D -m 644 -t "$root/python/quantd/_model/data" client/python/src/quantd/_model/data/*.{py,txt}
add client/python/src/quantd/libquantd_ops.so "$root/lib/libquantd_ops.so"
ln -s ../../lib/libquantd_ops.so "$root/python/quantd"
chmod -R u+w "$root"

if [[ -n ${PACKAGE_WHEEL:-} ]]; then
  PATH=$sdk/bin:$PATH ../hub/python -I tools/make_wheel.py "$root" "$out"
  exit
fi
archive=$out/$PACKAGE_NAME-$("$root/bin/quantd" --version | cut -d' ' -f2)-linux-x86_64.tar.gz
tar --create --gzip --owner=0 --group=0 --file "$archive" --directory "$stage" "$PACKAGE_NAME"
echo "$archive"
