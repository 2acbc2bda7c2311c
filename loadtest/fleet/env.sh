# shellcheck shell=bash
# Makes this package and the API's stubs importable. Scripts source it after common.sh.

# Sets BINARIES to a folder that holds the four programs, and builds them unless it was set.
prepare_binaries() {
    if [[ -z ${BINARIES:-} ]]; then
        (cd "${checkout:?}" && build_all >&2)
        BINARIES=$CARGO_TARGET_DIR/debug
    fi
    BINARIES=$(realpath "$BINARIES")
    export BINARIES
}

prepare_python() {
    local protos=("${checkout:?}"/proto/lamina/v1/*.proto) stubs partial
    stubs=${cache:?}/stubs/$(cat "${protos[@]}" "$checkout/scripts/requirements.txt" | sha256sum | cut -c1-16)
    if [[ ! -e $stubs ]]; then
        mkdir -p "$cache/stubs"
        partial=$(mktemp -d "$stubs.XXXXXX")
        python3 -m grpc_tools.protoc -I "$checkout/proto" --python_out="$partial" --grpc_python_out="$partial" "${protos[@]}"
        # Another run may have got there first.
        mv -T "$partial" "$stubs" 2>/dev/null || rm -r "$partial"
    fi
    export PYTHONPATH=$checkout/loadtest:$stubs
    # Children only ever exec, and gRPC's fork handlers would pause its calls for each.
    export GRPC_ENABLE_FORK_SUPPORT=0 GRPC_VERBOSITY=ERROR
}
