//! Open devices and registered memory.
//!
//! A process opens each device and its protection domain once: macOS runs out of domains that are made again and again.

use std::ffi::c_int;
use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError};
use std::{io, process, slice};

use super::abi::{Context, DeviceAttr, GidEntry, Mr, Opaque, PortAttr};
use super::library::{Library, created, succeeded, text};
use super::rules::{self, Access};
use crate::os::Mapping;

/// The most entries of a GID table that are read in one call, which takes less than 64 KiB, and one by one.
const MAX_GIDS: usize = 1024;
const MAX_SCANNED_GIDS: c_int = 32;

static OPEN: Mutex<Vec<Arc<Device>>> = Mutex::new(Vec::new());

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

extern "C" fn close_idle_devices() {
    if let Ok(mut open) = OPEN.try_lock() {
        open.clear();
    }
}

/// A device's name, and the outcome of opening it.
pub(super) type Listed = (String, io::Result<Arc<Device>>);

pub(super) struct Device {
    pub library: &'static Library,
    pub name: String,
    pub context: *mut Context,
    domain: Mutex<Opaque>,
    /// A forked child must leave its parent's devices alone.
    process: u32,
}

// SAFETY: the library allows contexts and protection domains to be used from any threads at once.
unsafe impl Send for Device {}
// SAFETY: as above.
unsafe impl Sync for Device {}

impl Device {
    /// The devices that are there now and `wanted`, by name.
    pub fn list(library: &'static Library, mut wanted: impl FnMut(&str) -> bool) -> io::Result<Vec<Listed>> {
        static AT_EXIT: Once = Once::new();
        let (mut open, mut count) = (lock(&OPEN), 0);
        // SAFETY: `count` outlives the call.
        let list = created(unsafe { (library.verbs.ibv_get_device_list)(&mut count) })?;
        // SAFETY: the handler takes nothing and does not unwind. Being registered late, it runs before the library's.
        AT_EXIT.call_once(|| _ = unsafe { libc::atexit(close_idle_devices) });
        let mut found = Vec::new();
        // SAFETY: the list holds `count` devices until it is freed.
        for &entry in unsafe { slice::from_raw_parts(list, count.max(0) as usize) } {
            // SAFETY: the entry is valid, and its name is a C string.
            let name = unsafe { text((library.verbs.ibv_get_device_name)(entry)) };
            if !wanted(&name) {
                continue;
            }
            // A device that was unplugged and has come back no longer answers on its old context.
            open.retain(|old| old.process == process::id() && (old.name != name || !old.ports().is_empty()));
            let device = open.iter().find(|old| old.name == name).cloned().map(Ok).unwrap_or_else(|| {
                // SAFETY: the entry is valid, and a context outlives the list.
                let context = created(unsafe { (library.verbs.ibv_open_device)(entry) })?;
                let (name, domain, process) = (name.clone(), Mutex::default(), process::id());
                let device = Arc::new(Self { library, name, context, domain, process });
                open.push(device.clone());
                Ok(device)
            });
            found.push((name, device));
        }
        // SAFETY: no entry is used from here on.
        unsafe { (library.verbs.ibv_free_device_list)(list) };
        found.sort_by(|a, b| a.0.cmp(&b.0));
        Ok(found)
    }

    /// Whether the library lists any device. Opens none.
    pub fn any(library: &'static Library) -> bool {
        let mut found = false;
        let _ = Self::list(library, |_| {
            found = true;
            false
        });
        found
    }

    pub fn is_inherited(&self) -> bool {
        self.process != process::id()
    }

    fn port(&self, number: u8) -> io::Result<PortAttr> {
        let mut attributes = PortAttr::default();
        // SAFETY: the context is open, and `attributes` is at least as large as the library's structure.
        succeeded(unsafe { (self.library.verbs.ibv_query_port)(self.context, number, &mut attributes) })?;
        Ok(attributes)
    }

    pub fn ports(&self) -> Vec<(u8, PortAttr)> {
        let mut attributes = DeviceAttr::default();
        // SAFETY: the context is open, and `attributes` is at least as large as the library's structure.
        let known = succeeded(unsafe { (self.library.verbs.ibv_query_device)(self.context, &mut attributes) });
        answering_ports(known.map_or(0, |()| attributes.phys_port_cnt), |number| self.port(number))
    }

    /// The GIDs of a port with their types, if the library can tell them.
    pub fn typed_gids(&self, port: u8) -> Option<Vec<GidEntry>> {
        let query = self.library.gid_table.as_ref()?._ibv_query_gid_table;
        let mut entries = vec![GidEntry::default(); MAX_GIDS];
        // SAFETY: the context is open, and the pointer, count and size describe `entries`.
        let count = unsafe { query(self.context, entries.as_mut_ptr(), MAX_GIDS, 0, size_of::<GidEntry>()) };
        entries.truncate(count.try_into().ok()?);
        entries.retain(|entry| entry.port_num == u32::from(port));
        Some(entries)
    }

    /// The first GIDs of a port, without types.
    pub fn scanned_gids(&self, port: u8, attributes: &PortAttr) -> Vec<GidEntry> {
        let entry = |index: c_int| {
            let mut entry = GidEntry { gid_index: index as u32, ..GidEntry::default() };
            // SAFETY: the context is open, and the GID outlives the call.
            let code = unsafe { (self.library.verbs.ibv_query_gid)(self.context, port, index, &mut entry.gid) };
            (code == 0).then_some(entry)
        };
        (0..attributes.gid_tbl_len.min(MAX_SCANNED_GIDS)).filter_map(entry).collect()
    }

    /// The protection domain, which is allocated when it is first needed.
    pub fn domain(&self) -> io::Result<Opaque> {
        let mut domain = lock(&self.domain);
        if domain.is_null() {
            // SAFETY: the context is open.
            *domain = Opaque(created(unsafe { (self.library.verbs.ibv_alloc_pd)(self.context) })?);
        }
        Ok(*domain)
    }
}

/// A Thunderbolt device's active port is not always its first.
fn answering_ports<T>(count: u8, query: impl Fn(u8) -> io::Result<T>) -> Vec<(u8, T)> {
    (1..=count).filter_map(|number| Some((number, query(number).ok()?))).collect()
}

impl Drop for Device {
    fn drop(&mut self) {
        let domain = *lock(&self.domain);
        if self.is_inherited() {
            return;
        }
        // SAFETY: whatever was made from the domain or the context held this device, and so is gone.
        unsafe {
            if !domain.is_null() {
                (self.library.verbs.ibv_dealloc_pd)(domain);
            }
            (self.library.verbs.ibv_close_device)(self.context);
        }
    }
}

/// Page-aligned memory that a device may read and write.
pub(super) struct Region {
    pub device: Arc<Device>,
    pub key: u32,
    registration: *mut Mr,
    memory: Mapping,
}

impl Region {
    pub fn new(device: &Arc<Device>, bytes: usize) -> io::Result<Self> {
        let (domain, memory) = (device.domain()?, Mapping::private(bytes)?);
        // Before Linux 5.12, a fork would part this process from the pages that the device writes.
        #[cfg(target_os = "linux")]
        // SAFETY: the range is the mapping, which no child uses.
        let _ = unsafe { libc::madvise(memory.start().cast(), bytes, libc::MADV_DONTFORK) };
        let access = Access::under(rules::are_apples()).region;
        // SAFETY: the domain is valid, and the mapping outlives the registration.
        let registration =
            created(unsafe { (device.library.verbs.ibv_reg_mr)(domain, memory.start(), bytes, access) })?;
        // SAFETY: the library has just returned this structure.
        Ok(Self { device: device.clone(), key: unsafe { (*registration).lkey }, registration, memory })
    }

    pub fn start(&self) -> *mut u8 {
        self.memory.start()
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        if !self.device.is_inherited() {
            // SAFETY: the registration is valid, and its queue pair was destroyed first.
            unsafe { (self.device.library.verbs.ibv_dereg_mr)(self.registration) };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_port_is_asked_and_none_that_the_device_lacks() {
        let query = |number| if number == 1 { Err(io::ErrorKind::InvalidInput.into()) } else { Ok(()) };
        assert_eq!(answering_ports(3, query), [(2, ()), (3, ())]);
    }
}
