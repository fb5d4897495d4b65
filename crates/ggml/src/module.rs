//! Modules: ggml's loadable back ends, as files. Which are at hand, and how one is opened.

use crate::Error;
use crate::gpu::owned;
use llama_cpp_sys_2 as sys;
use std::ffi::{CStr, CString, OsStr, OsString, c_int, c_void};
use std::fs::File;
use std::os::fd::IntoRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::ptr::NonNull;
use std::sync::OnceLock;

/// ggml's variable, which names one more module.
const PATH_VARIABLE: &str = "GGML_BACKEND_PATH";
/// From a node to its children: two lines for each module that it found, its path and where it holds it open.
const HELD_VARIABLE: &str = "PYROSOME_HELD_MODULES";
/// ggml's name in a file and in its registry. A vendor's own back end comes first.
const GPU_MODULES: [(&str, &str); 3] = [("cuda", "CUDA"), ("hip", "ROCm"), ("vulkan", "Vulkan")];

pub(crate) struct Module {
    /// A CPU variant's name or a GPU back end's. For a file that is neither by its name, that name.
    pub name: String,
    pub is_cpu: bool,
    /// Whether the user named it, and so expects it to load.
    pub is_named: bool,
    /// What came of loading it as a GPU's back end.
    pub loaded: OnceLock<Result<(), String>>,
    path: PathBuf,
}

/// A module that was opened. It is never closed, since ggml cannot stop a back end's threads.
pub(crate) struct Library(NonNull<c_void>);

/// Reads only folders. The first module of a name hides the others.
pub(crate) fn at_hand() -> &'static [Module] {
    static MODULES: OnceLock<Vec<Module>> = OnceLock::new();
    MODULES.get_or_init(|| {
        let named = std::env::var_os(PATH_VARIABLE).unwrap_or_default();
        let named = named.to_str().map_or_else(|| Path::new(&named), |text| Path::new(text.trim()));
        // An empty path is an error here, and so counts as unset.
        let mut modules = Vec::from_iter(std::path::absolute(named).ok().map(Module::named));
        let files = std::env::var_os(HELD_VARIABLE).map_or_else(installed_files, |list| held_files(&list));
        for module in
            files.into_iter().filter_map(|(path, file)| Some(Module { path: file, ..Module::by_file_name(&path)? }))
        {
            if modules.iter().all(|known| known.name != module.name) {
                modules.push(module);
            }
        }
        let place = |module: &Module| GPU_MODULES.iter().position(|&(_, name)| name == module.name);
        modules.sort_by_key(|module| (!module.is_named, place(module), module.name.clone()));
        modules
    })
}

/// Each with the path through which to open it.
fn installed_files() -> Vec<(PathBuf, PathBuf)> {
    let executable = std::env::current_exe().and_then(std::fs::canonicalize);
    let beside = executable.as_deref().ok().and_then(Path::parent);
    let folders = beside.into_iter().flat_map(|beside| [beside.to_owned(), beside.join("../lib/pyrosome")]);
    folders
        .filter_map(|folder| folder.read_dir().ok())
        .flatten()
        .flatten()
        .map(|file| (file.path(), file.path()))
        .collect()
}

/// The same, as the node found them. A file is opened by its own path while that leads to it, since it may look for
/// libraries beside itself.
fn held_files(list: &OsStr) -> Vec<(PathBuf, PathBuf)> {
    let lines: Vec<_> = list.as_bytes().split(|&byte| byte == b'\n').map(OsStr::from_bytes).map(Path::new).collect();
    let identity = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
    let choose = |&[path, held]: &[&Path; 2]| {
        let is_replaced = identity(held).is_some_and(|held| identity(path) != Some(held));
        (path.to_owned(), if is_replaced { held } else { path }.to_owned())
    };
    lines.as_chunks().0.iter().map(choose).collect()
}

/// Keeps the installed modules open for good. Children that get this variable take these and no others, and on Linux
/// even after an upgrade has replaced them.
pub fn hold_modules() -> (&'static str, OsString) {
    let mut list = OsString::new();
    for Module { path, .. } in at_hand().iter().filter(|module| !module.is_named) {
        let held = File::open(path).map(|file| format!("/proc/{}/fd/{}", std::process::id(), file.into_raw_fd()));
        list.extend([path.as_os_str(), format!("\n{}\n", held.unwrap_or_default()).as_ref()]);
    }
    (HELD_VARIABLE, list)
}

/// Fails if the user named a module that is no file.
pub(crate) fn check_named() -> Result<(), Error> {
    let missing = at_hand().iter().find(|module| module.is_named && !module.path.is_file());
    missing.map_or(Ok(()), |module| Err(Error::Module(module.failure("it is not a file"))))
}

impl Module {
    fn new(path: &Path, name: &str, is_cpu: bool) -> Self {
        Self { name: name.to_owned(), is_cpu, is_named: false, loaded: OnceLock::new(), path: path.to_owned() }
    }

    fn by_file_name(path: &Path) -> Option<Self> {
        let stem = path.file_name()?.to_str()?.strip_prefix("libggml-")?.strip_suffix(".so")?;
        let gpu = || GPU_MODULES.iter().find(|&&(own, _)| own == stem).map(|(_, name)| Self::new(path, name, false));
        stem.strip_prefix("cpu-").map(|variant| Self::new(path, variant, true)).or_else(gpu)
    }

    fn named(path: PathBuf) -> Self {
        let other = || Self::new(&path, &path.file_name().unwrap_or_default().to_string_lossy(), false);
        Self { is_named: true, ..Self::by_file_name(&path).unwrap_or_else(other) }
    }

    /// The message for a module that cannot be used.
    pub fn failure(&self, cause: &str) -> String {
        let path = self.path.display();
        if self.is_named {
            format!("{PATH_VARIABLE} names {path}, which cannot be loaded: {cause}; name a ggml back end, or unset it")
        } else {
            format!("{path} cannot be loaded: {cause}")
        }
    }

    /// Runs the file's constructors, and those of the driver that it is linked with.
    pub fn open(&self) -> Result<Library, String> {
        let path = CString::new(self.path.as_os_str().as_encoded_bytes()).map_err(|error| error.to_string())?;
        // SAFETY: the path is terminated. The file is trusted as the program is, since the user put it here.
        let handle = unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_NOW | libc::RTLD_LOCAL) };
        let library = NonNull::new(handle).map(Library).ok_or_else(|| {
            // SAFETY: it gives null or a terminated string, which belongs to this thread.
            let cause = unsafe { owned(libc::dlerror()) }.unwrap_or_default();
            cause.trim_start_matches(&format!("{}: ", self.path.display())).to_owned()
        })?;
        // SAFETY: modules/CMakeLists.txt defines it as a string. Modules from elsewhere have none.
        let built_for = unsafe { owned(library.symbol(c"pyrosome_ggml_package").cast()) };
        match built_for.zip(option_env!("GGML_PACKAGE")) {
            Some((theirs, ours)) if theirs != ours => Err(format!(
                "it is for llama-cpp-sys-2 {theirs}, and this program has {ours}; install the modules that came with it"
            )),
            _ => Ok(library),
        }
    }
}

impl Library {
    /// Null if it has none of that name.
    fn symbol(&self, name: &CStr) -> *mut c_void {
        // SAFETY: the handle is open, and the name is terminated.
        unsafe { libc::dlsym(self.0.as_ptr(), name.as_ptr()) }
    }

    /// How well it suits this machine, if it says. Zero means that none of its other code may run.
    pub fn score(&self) -> Option<c_int> {
        type Score = Option<extern "C" fn() -> c_int>;
        // SAFETY: ggml gives this name that type.
        unsafe { std::mem::transmute::<*mut c_void, Score>(self.symbol(c"ggml_backend_score")) }.map(|score| score())
    }

    /// Starts its back end, and so its driver. The result is not yet in ggml's registry.
    pub fn start(&self) -> Result<sys::ggml_backend_reg_t, String> {
        type Init = Option<extern "C" fn() -> sys::ggml_backend_reg_t>;
        if self.score() == Some(0) {
            return Err("it needs instructions or hardware that this machine lacks".to_owned());
        }
        // SAFETY: ggml gives this name that type.
        let init = unsafe { std::mem::transmute::<*mut c_void, Init>(self.symbol(c"ggml_backend_init")) };
        let back_end = init.ok_or("it is not a back end of ggml")?();
        if back_end.is_null() {
            return Err("it does not start, which usually means that its driver is missing".to_owned());
        }
        // SAFETY: in every version of ggml, a back end starts with the number of its interface.
        let [theirs, ours] = unsafe { [back_end, sys::ggml_backend_cpu_reg()].map(|each| *each.cast::<c_int>()) };
        if theirs != ours {
            return Err(format!("it has version {theirs} of ggml's interface, and this program has {ours}"));
        }
        Ok(back_end)
    }
}
