//! A unit of the user's own systemd.

use super::manager::{Manager, NOTICE, STOP_SECONDS, Service, home_folder, run, text, user_id};
use crate::commands::note;
use crate::environment;
use anyhow::{Context, Result};
use std::fs;
use std::path::{Path, PathBuf};

const UNIT: &str = "pyrosome.service";

pub struct Systemd {
    path: PathBuf,
    /// Exists if `install` has turned lingering on, which other services of the user may have done before.
    linger_mark: PathBuf,
}

/// One word of a unit. A `%` would start a specifier.
fn quoted(text: &str) -> String {
    format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\"").replace('%', "%%"))
}

fn command_line(program: &str) -> String {
    // systemd refuses a program with one of these in its path, however it is escaped. An argument may have them.
    match program.contains(['"', '\'', '\\', '$']) {
        true => format!("/bin/sh -c 'exec \"$$0\" serve' {}", quoted(program).replace('$', "$$")),
        false => format!("{} serve", quoted(program)),
    }
}

async fn systemctl(words: &[&str]) -> Result<String> {
    run(&[&["systemctl", "--user"], words].concat()).await
}

impl Systemd {
    pub fn new() -> Result<Self> {
        let given = pyrosome_store::path_variable("XDG_CONFIG_HOME").filter(|folder| folder.is_absolute());
        let folder = given.map_or_else(|| home_folder().map(|home| home.join(".config")), Ok)?;
        Ok(Self { path: folder.join("systemd/user").join(UNIT), linger_mark: environment::home()?.join("lingers") })
    }

    /// Without lingering, a user's services run only while that user is logged in.
    async fn linger(&self) -> Result<()> {
        let user = user_id().await?;
        let state = run(&["loginctl", "show-user", &user, "--property=Linger", "--value"]).await;
        if !state.is_ok_and(|state| state == "yes") {
            run(&["loginctl", "--no-ask-password", "enable-linger", &user]).await?;
            fs::create_dir_all(self.linger_mark.with_file_name(""))?;
            fs::write(&self.linger_mark, "")?;
        }
        Ok(())
    }
}

impl Manager for Systemd {
    fn path(&self) -> &Path {
        &self.path
    }

    fn unit(&self, Service { program, variables }: &Service) -> Result<String> {
        let line = |(name, value): &(&str, String)| format!("Environment={}\n", quoted(&format!("{name}={value}")));
        let (environment, command) = (String::from_iter(variables.iter().map(line)), command_line(program));
        Ok(format!(
            "# {NOTICE}
[Unit]
Description=Pyrosome node

[Service]
{environment}ExecStart={command}
SyslogIdentifier=pyrosome
Restart=on-failure
RestartSec=2
# The node hands its work over, and then ends its runners itself.
KillMode=mixed
TimeoutStopSec={STOP_SECONDS}
# A runner that the kernel kills for memory is replaced by its node.
OOMPolicy=continue
# RDMA pins its buffers. The user's own limit caps this.
LimitMEMLOCK=infinity
NoNewPrivileges=true

[Install]
WantedBy=default.target
"
        ))
    }

    fn log_command(&self) -> String {
        "journalctl --user-unit pyrosome".to_owned()
    }

    async fn is_running(&self) -> Result<bool> {
        let state = systemctl(&["show", UNIT, "--property=SubState", "--value"]).await;
        Ok(state.context("this user's systemd does not answer; log in as the user, without su or sudo")? == "running")
    }

    async fn start(&self) -> Result<()> {
        // By its path, in case systemd has another XDG_CONFIG_HOME than this shell.
        systemctl(&["enable", &text(&self.path)?]).await?;
        systemctl(&["restart", UNIT]).await?;
        if let Err(error) = self.linger().await {
            note(format!(
                "warning: the node runs only while you are logged in; run `sudo loginctl enable-linger $USER` ({error:#})"
            ));
        }
        Ok(())
    }

    async fn stop(&self) -> Result<()> {
        systemctl(&["stop", UNIT]).await?;
        systemctl(&["disable", UNIT]).await.map(drop)
    }

    async fn forget(&self) -> Result<()> {
        systemctl(&["daemon-reload"]).await?;
        if self.linger_mark.exists() {
            run(&["loginctl", "--no-ask-password", "disable-linger", &user_id().await?]).await?;
            fs::remove_file(&self.linger_mark)?;
        }
        Ok(())
    }
}
