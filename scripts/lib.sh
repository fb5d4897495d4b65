# shellcheck shell=bash
# Shared by the other scripts: where things are, and how missing tools get installed.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
export PYROSOME_PEERS=${PYROSOME_PEERS:-${XDG_CACHE_HOME:-$HOME/.cache}/pyrosome-peers}
target=${CARGO_TARGET_DIR:-target}
[[ $target == /* ]] || target=$root/$target
# Cargo's profile for tests and lints.
# shellcheck disable=SC2034
profile=${PYROSOME_PROFILE:-release}
# rustup's folder is missing from PATH until the next login.
PATH=$PATH:${CARGO_HOME:-$HOME/.cargo}/bin

fail() {
    printf 'error: %s\n' "$1" >&2
    exit 1
}

has() {
    command -v "$1" >/dev/null
}

# What a user typed, in lower case and without spaces. The bash of macOS cannot change a word's case.
lower_word() {
    tr '[:upper:]' '[:lower:]' <<<"${1//[[:space:]]/}"
}

is_present() {
    case $1 in
    libclang)
        # Apple's comes with the compiler.
        [[ -n ${LIBCLANG_PATH:-} || $(uname) == Darwin ]] ||
            compgen -G '/usr/lib/llvm*/lib/libclang.so' >/dev/null || compgen -G '/usr/lib*/libclang.so' >/dev/null
        ;;
    venv) python3 -c 'import ensurepip, venv' 2>/dev/null ;;
    verbs.h) [[ -e /usr/include/infiniband/verbs.h ]] ;;
    *) has "$1" ;;
    esac
}

# package_of MANAGER TOOL
package_of() {
    case $1:$2 in
    apt-get:c++) echo g++ ;;
    pacman:c++) echo gcc ;;
    *:c++) echo gcc-c++ ;;
    apt-get:libclang) echo libclang-dev ;;
    pacman:libclang) echo clang ;;
    *:libclang) echo clang-devel ;;
    apt-get:venv) echo python3-venv ;;
    pacman:venv | brew:venv) echo python ;;
    *:venv) echo python3 ;;
    dnf:shellcheck | zypper:shellcheck) echo ShellCheck ;;
    dnf:ip) echo iproute ;;
    *:ip) echo iproute2 ;;
    apt-get:verbs.h) echo libibverbs-dev ;;
    *:nft) echo nftables ;;
    *) echo "$2" ;;
    esac
}

# need TOOL...: installs those that are missing, or prints the command and fails if that takes a password.
need() {
    local tool manager install missing=() packages=()
    for tool; do
        is_present "$tool" || missing+=("$tool")
    done
    ((${#missing[@]})) || return 0
    for manager in apt-get dnf pacman zypper brew none; do
        has "$manager" && break
    done
    for tool in "${missing[@]}"; do
        packages+=("$(package_of "$manager" "$tool")")
    done
    case $manager in
    apt-get) install="apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install -y ${packages[*]}" ;;
    dnf | zypper) install="$manager install -y ${packages[*]}" ;;
    pacman) install="pacman -S --needed --noconfirm ${packages[*]}" ;;
    brew) install="brew install ${packages[*]}" ;;
    none) fail "${missing[*]} must be installed, and no known package manager is here (on a Mac, install Homebrew)" ;;
    esac
    local command=(sh -c "$install")
    if [[ $manager != brew && $(id -u) != 0 ]]; then
        sudo -n true 2>/dev/null || fail "${missing[*]} must be installed; run: sudo sh -c '$install'"
        command=(sudo -n "${command[@]}")
    fi
    echo "Installing ${packages[*]}" >&2
    "${command[@]}" </dev/null >&2 || fail "this did not work: $install"
}

need_build_tools() {
    has cargo || fail "Rust must be installed; run: curl --proto '=https' --tlsv1.2 -sSf https://sh.rustup.rs | sh"
    if [[ $(uname) == Darwin ]] && ! xcode-select -p >/dev/null 2>&1; then
        fail "Apple's compiler must be installed; run: xcode-select --install"
    fi
    need c++ make cmake libclang
}

# Prints the folder of the package that holds ggml's source, be it a registry's or a vendored one.
ggml_package() {
    local manifest
    manifest=$(cd "$root" && cargo metadata --locked --format-version 1 --filter-platform "$(rustc --print host-tuple)" |
        grep -o '"manifest_path":"[^"]*/llama-cpp-sys-2[^"/]*/Cargo.toml"') || fail "Cargo cannot find llama-cpp-sys-2"
    manifest=${manifest#*:\"}
    echo "${manifest%/*}"
}

# build [GPUS]: builds the release binary and prints its path. Beside it are the modules of these GPUs, and of no others.
build() {
    need_build_tools
    local binary=$target/release/pyrosome quiet=--quiet name module
    if [[ ! -x $binary ]]; then
        quiet=
        echo "The first build compiles ggml, and takes several minutes." >&2
    fi
    # Cargo finds its settings from the working folder.
    (cd "$root" && cargo build --release --locked --workspace $quiet >&2) || return
    for name in cuda rocm vulkan; do
        module=$target/release/libggml-${name/rocm/hip}.so
        if [[ " ${1:-} " != *" $name "* ]]; then
            [[ ! -e $module ]] || rm "$module"
        elif [[ $root/Cargo.lock -nt $module || $root/crates/ggml/modules/CMakeLists.txt -nt $module ]]; then
            "$root/scripts/back-ends" "$name" >/dev/null || return
        fi
    done
    echo "$binary"
}

# Lets the next build run on any x86-64 CPU with AVX2, or on any ARM chip of this system, unless RUSTFLAGS says otherwise.
aim_at_any_cpu() {
    if [[ $(uname -sm) == *x86_64 ]]; then
        export RUSTFLAGS=${RUSTFLAGS:--C target-cpu=x86-64-v3}
        return
    fi
    # llama-cpp-sys-2 passes any CPU but native on as -march, which on ARM takes no CPU's name. With none, the compilers
    # build for an M1 on macOS, and for ARMv8.0 on Linux. The space replaces the flags of .cargo/config.toml.
    export RUSTFLAGS=${RUSTFLAGS:- }
    [[ $RUSTFLAGS != *target-cpu=* || $RUSTFLAGS == *target-cpu=native* ]] ||
        fail "on this system ggml builds only with target-cpu=native, or with none; change or unset RUSTFLAGS"
}

# Builds the Python package as users do, and sets $python to an interpreter that finds it, PyTorch and pytest.
install_python_package() {
    "$root/scripts/setup-peers" python
    python=$PYROSOME_PEERS/env/bin/python
    export PYTHONPATH=$root/target/python
    rm -rf "$PYTHONPATH"
    local install=("$python" -m pip install -q --root-user-action ignore --target "$PYTHONPATH")
    "${install[@]}" pytest==9.2.0
    MATURIN_PEP517_ARGS="--profile $profile" "${install[@]}" --no-deps "$root"
}
