//! A finding, and the codes that scripts may rely on.

use super::action::Action;
use serde::{Serialize, Serializer};
use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    /// Something that was set up does not work.
    Error,
    /// It works, but slower or less surely than it could.
    Warning,
    Info,
}

impl fmt::Display for Severity {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&format!("{self:?}").to_lowercase())
    }
}

macro_rules! codes {
    ($($variant:ident $name:literal,)*) => {
        /// In the order in which to fix them. `docs/rdma.md` explains each.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        #[non_exhaustive]
        pub enum Code { $($variant,)* }

        impl Code {
            pub const ALL: &[Self] = &[$(Self::$variant,)*];

            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }
        }
    };
}

codes! {
    ToolMissing "tool-missing",
    ToolFailed "tool-failed",
    ToolTimeout "tool-timeout",
    OutputUnreadable "output-unreadable",
    MacosTooOld "macos-too-old",
    NoThunderbolt5 "no-thunderbolt-5",
    RdmaDisabled "rdma-disabled",
    RdmaNoDevices "rdma-no-devices",
    ThunderboltBridge "thunderbolt-bridge",
    PortUnusable "port-unusable",
    CableSlow "cable-slow",
    CableIndirect "cable-indirect",
    CableLoop "cable-loop",
    CableMissing "cable-missing",
    Cable "cable",
    PortNoAddress "port-no-address",
    PortSelfAssigned "port-self-assigned",
    SubnetMismatch "subnet-mismatch",
    SubnetShared "subnet-shared",
    NotThunderbolt "not-thunderbolt",
    RdmaNone "rdma-none",
    RdmaUverbsMissing "rdma-uverbs-missing",
    RdmaDeviceNodesMissing "rdma-device-nodes-missing",
    RdmaLibraryMissing "rdma-library-missing",
    RdmaProviderMissing "rdma-provider-missing",
    RdmaDeviceDenied "rdma-device-denied",
    RdmaDeviceFailed "rdma-device-failed",
    RdmaUnsupported "rdma-unsupported",
    RdmaExhausted "rdma-exhausted",
    MemlockLow "memlock-low",
    RdmaPortDown "rdma-port-down",
    RdmaNoSubnetManager "rdma-no-subnet-manager",
    RdmaReady "rdma-ready",
    NoNode "no-node",
    NodeDown "node-down",
    NodeSilent "node-silent",
    KeyDiffers "key-differs",
    ProtocolDiffers "protocol-differs",
    LocalNetworkDenied "local-network-denied",
    PortBlocked "port-blocked",
    LinkOneWay "link-one-way",
    RanksBlocked "ranks-blocked",
    PeerUnreachable "peer-unreachable",
    NodeProblem "node-problem",
    Firewall "firewall",
    RdmaLinkDead "rdma-link-dead",
    RdmaLink "rdma-link",
    OsDiffers "os-differs",
    VersionDiffers "version-differs",
    MaySleep "may-sleep",
    WiredLimit "wired-limit",
    CpuFeaturesUnused "cpu-features-unused",
    GpuUnused "gpu-unused",
    GpuDriverMissing "gpu-driver-missing",
    NvlinkDown "nvlink-down",
    IbgdaUnavailable "ibgda-unavailable",
    GinUnavailable "gin-unavailable",
    GpuRdmaReady "gpu-rdma-ready",
}

impl Serialize for Code {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}

#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Finding {
    pub code: Code,
    pub severity: Severity,
    /// The host or node on which it was seen.
    pub host: String,
    pub message: String,
    /// What was read.
    pub evidence: String,
    /// Empty if there is nothing to do.
    pub fix: String,
    /// Those of the fix that run as they are, in a shell on that host.
    pub commands: Vec<String>,
    #[serde(skip)]
    pub(super) action: Option<Action>,
}

/// Other hosts name their devices and write their errors, and nothing of theirs may steer a terminal or a script.
pub(super) fn one_line(text: impl AsRef<str>) -> String {
    text.as_ref().replace(char::is_control, " ")
}

impl Finding {
    pub(super) fn new(code: Code, severity: Severity, host: &str, message: impl AsRef<str>) -> Self {
        let (host, message) = (one_line(host), one_line(message));
        let (evidence, fix, commands) = Default::default();
        Self { code, severity, host, message, evidence, fix, commands, action: None }
    }

    pub(super) fn seen(self, evidence: impl AsRef<str>) -> Self {
        Self { evidence: one_line(evidence), ..self }
    }

    pub(super) fn fix(self, fix: impl AsRef<str>) -> Self {
        Self { fix: one_line(fix), ..self }
    }

    /// One with a name in it that a shell would read as more than a word is not offered: another host chose that name.
    pub(super) fn run(mut self, command: impl AsRef<str>) -> Self {
        let is_plain = command.as_ref().chars().all(|one| one.is_ascii_alphanumeric() || " -_./=,:".contains(one));
        self.commands.extend(is_plain.then(|| command.as_ref().to_owned()));
        self
    }

    /// A fix that is one command.
    pub(super) fn fix_by(self, command: impl AsRef<str>) -> Self {
        self.fix(&command).run(command)
    }

    pub(super) fn action(self, action: impl Into<Option<Action>>) -> Self {
        Self { action: action.into(), ..self }
    }
}
