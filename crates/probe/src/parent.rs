//! Tying a process's life to its parent's.

/// Has the kernel kill this process when the thread that started it ends. That works even while it is being stopped,
/// and so cannot notice a closed pipe. Only Linux can.
pub fn end_with_parent() {
    #[cfg(target_os = "linux")]
    let _ = rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL));
}

/// Whether it was started to outlive its terminal, as by `nohup`.
#[allow(unsafe_code)]
pub fn ignores_hangups() -> bool {
    // SAFETY: zeros are a valid `sigaction`, and without a new action the call only writes the present one there.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(libc::SIGHUP, std::ptr::null(), &mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    }
}
