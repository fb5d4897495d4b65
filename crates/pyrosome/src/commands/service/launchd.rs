//! An agent of the user's launchd.

use super::manager::{Manager, NOTICE, STOP_SECONDS, Service, home_folder, run, text, user_id};
use anyhow::{Context, Result, bail};
use std::path::{Path, PathBuf};
use std::time::Duration;
use tokio::time::{Instant, sleep};

const LABEL: &str = "pyrosome";
/// In the home folder.
const LOG: &str = "Library/Logs/pyrosome.log";
const POLL: Duration = Duration::from_millis(100);

pub struct Launchd {
    path: PathBuf,
    log: PathBuf,
}

fn string(text: &str) -> String {
    format!("<string>{}</string>", text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;"))
}

/// That of the user's login, where the GPU and the Local Network permission are.
async fn domain() -> Result<String> {
    Ok(format!("gui/{}", user_id().await?))
}

async fn target() -> Result<String> {
    Ok(format!("{}/{LABEL}", domain().await?))
}

/// `None` if launchd does not have it.
async fn description() -> Result<Option<String>> {
    Ok(run(&["launchctl", "print", &target().await?]).await.ok())
}

impl Launchd {
    pub fn new() -> Result<Self> {
        let home = home_folder()?;
        Ok(Self { path: home.join(format!("Library/LaunchAgents/{LABEL}.plist")), log: home.join(LOG) })
    }
}

impl Manager for Launchd {
    fn path(&self) -> &Path {
        &self.path
    }

    fn unit(&self, Service { program, variables }: &Service) -> Result<String> {
        let entry = |(name, value): &(&str, String)| format!("    <key>{name}</key>\n    {}\n", string(value));
        let environment = String::from_iter(variables.iter().map(entry));
        let (program, log) = (string(program), string(&text(&self.log)?));
        Ok(format!(
            r#"<?xml version="1.0" encoding="UTF-8"?>
<!DOCTYPE plist PUBLIC "-//Apple//DTD PLIST 1.0//EN" "http://www.apple.com/DTDs/PropertyList-1.0.dtd">
<!-- {NOTICE} -->
<plist version="1.0">
<dict>
  <key>Label</key>
  <string>{LABEL}</string>
  <key>ProgramArguments</key>
  <array>
    {program}
    <string>serve</string>
  </array>
  <key>EnvironmentVariables</key>
  <dict>
{environment}  </dict>
  <key>StandardErrorPath</key>
  {log}
  <key>RunAtLoad</key>
  <true/>
  <key>KeepAlive</key>
  <dict>
    <key>SuccessfulExit</key>
    <false/>
  </dict>
  <key>ExitTimeOut</key>
  <integer>{STOP_SECONDS}</integer>
  <!-- Other types are throttled. -->
  <key>ProcessType</key>
  <string>Interactive</string>
  <key>SoftResourceLimits</key>
  <dict>
    <key>NumberOfFiles</key>
    <integer>10240</integer>
  </dict>
</dict>
</plist>
"#
        ))
    }

    fn log_command(&self) -> String {
        format!("tail ~/{LOG}")
    }

    async fn is_running(&self) -> Result<bool> {
        let Some(description) = description().await? else {
            let session = run(&["launchctl", "print", &domain().await?]).await;
            return session
                .map(|_| false)
                .context("this user is not logged in at the Mac's screen; log in there first");
        };
        Ok(description.lines().any(|line| line.trim() == "state = running"))
    }

    async fn start(&self) -> Result<()> {
        self.stop().await?;
        std::fs::create_dir_all(self.log.with_file_name(""))?;
        run(&["launchctl", "enable", &target().await?]).await?;
        run(&["launchctl", "bootstrap", &domain().await?, &text(&self.path)?]).await.map(drop)
    }

    async fn stop(&self) -> Result<()> {
        if description().await?.is_none() {
            return Ok(());
        }
        // It may return before the node has ended, and then reports that as an error.
        let (outcome, deadline) = (
            run(&["launchctl", "bootout", &target().await?]).await,
            Instant::now() + Duration::from_secs(STOP_SECONDS + 5),
        );
        while description().await?.is_some() {
            if Instant::now() > deadline {
                outcome?;
                bail!("launchd has not stopped the node; try again");
            }
            sleep(POLL).await;
        }
        Ok(())
    }
}
