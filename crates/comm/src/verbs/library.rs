//! The verbs library, loaded at run time so that one binary also runs without it.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::OnceLock;
use std::{io, mem};

use super::abi::{Channel, Context, DeviceAttr, GidEntry, Mr, Opaque, PortAttr, Qp, QpAttr, QpInitAttr};

const PATH: &CStr = if cfg!(target_os = "macos") { c"/usr/lib/librdma.dylib" } else { c"libibverbs.so.1" };

/// Declares a table of functions that are all there or all missing.
macro_rules! functions {
    ($table:ident { $($name:ident($($argument:ty),*) $(-> $result:ty)?;)* }) => {
        pub(super) struct $table { $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?),* }

        impl $table {
            fn find(library: *mut c_void) -> Result<Self, String> {
                Ok(Self {$(
                    // SAFETY: the name ends in a NUL, the library stays loaded, and the type is that of the header.
                    $name: unsafe {
                        let address = libc::dlsym(library, concat!(stringify!($name), "\0").as_ptr().cast());
                        mem::transmute::<*mut c_void, Option<unsafe extern "C" fn($($argument),*) $(-> $result)?>>(address)
                    }
                    .ok_or_else(|| format!("{} lacks {}", PATH.to_string_lossy(), stringify!($name)))?,
                )*})
            }
        }
    };
}

functions!(Verbs {
    ibv_get_device_list(*mut c_int) -> *mut Opaque;
    ibv_free_device_list(*mut Opaque);
    ibv_get_device_name(Opaque) -> *const c_char;
    ibv_open_device(Opaque) -> *mut Context;
    ibv_close_device(*mut Context) -> c_int;
    ibv_query_device(*mut Context, *mut DeviceAttr) -> c_int;
    ibv_query_port(*mut Context, u8, *mut PortAttr) -> c_int;
    ibv_query_gid(*mut Context, u8, c_int, *mut [u64; 2]) -> c_int;
    ibv_alloc_pd(*mut Context) -> *mut c_void;
    ibv_dealloc_pd(Opaque) -> c_int;
    ibv_reg_mr(Opaque, *mut u8, usize, c_int) -> *mut Mr;
    ibv_dereg_mr(*mut Mr) -> c_int;
    ibv_create_cq(*mut Context, c_int, Opaque, *mut Channel, c_int) -> *mut c_void;
    ibv_destroy_cq(Opaque) -> c_int;
    ibv_create_qp(Opaque, *mut QpInitAttr) -> *mut Qp;
    ibv_modify_qp(*mut Qp, *mut QpAttr, c_int) -> c_int;
    ibv_destroy_qp(*mut Qp) -> c_int;
});

functions!(Events {
    ibv_create_comp_channel(*mut Context) -> *mut Channel;
    ibv_destroy_comp_channel(*mut Channel) -> c_int;
    ibv_get_cq_event(*mut Channel, *mut Opaque, *mut Opaque) -> c_int;
    ibv_ack_cq_events(Opaque, u32);
});

functions!(GidTable {
    _ibv_query_gid_table(*mut Context, *mut GidEntry, usize, u32, usize) -> isize;
});

pub(super) struct Library {
    pub verbs: Verbs,
    pub events: Option<Events>,
    /// Since rdma-core 32.
    pub gid_table: Option<GidTable>,
}

impl Library {
    /// The library, or the loader's words for why not.
    pub fn get() -> Result<&'static Self, &'static str> {
        static LIBRARY: OnceLock<Result<Library, String>> = OnceLock::new();
        LIBRARY.get_or_init(Self::load).as_ref().map_err(String::as_str)
    }

    fn load() -> Result<Self, String> {
        // SAFETY: the path is a C string, and the system's verbs library is sound to initialise.
        let library = unsafe { libc::dlopen(PATH.as_ptr(), libc::RTLD_NOW) };
        if library.is_null() {
            // SAFETY: the call takes nothing, and gives null or this thread's last error as a C string.
            return Err(unsafe { text(libc::dlerror()) });
        }
        Ok(Self {
            verbs: Verbs::find(library)?,
            events: Events::find(library).ok(),
            gid_table: GidTable::find(library).ok(),
        })
    }
}

/// # Safety
///
/// `pointer` must be null or a C string.
pub(super) unsafe fn text(pointer: *const c_char) -> String {
    // SAFETY: the caller's promise.
    if pointer.is_null() { String::new() } else { unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into() }
}

/// The outcome of a call that gives null and sets `errno`.
pub(super) fn created<T>(pointer: *mut T) -> io::Result<*mut T> {
    if pointer.is_null() { Err(io::Error::last_os_error()) } else { Ok(pointer) }
}

/// The outcome of a call that gives an error number. Some providers negate it, and some give -1 and set `errno`.
pub(super) fn succeeded(code: c_int) -> io::Result<()> {
    match code {
        0 => Ok(()),
        -1 => Err(io::Error::last_os_error()),
        _ => Err(io::Error::from_raw_os_error(code.saturating_abs())),
    }
}
