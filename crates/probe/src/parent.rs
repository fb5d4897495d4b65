//! Tying a process's life to its parent's.

/// Has the kernel kill this process when the thread that started it ends. That works even while it is being stopped,
/// and so cannot notice a closed pipe. Only Linux can.
pub fn end_with_parent() {
    #[cfg(target_os = "linux")]
    let _ = rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL));
}
