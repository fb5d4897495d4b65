//! The fixes that a script can make, as lines of shell.

use crate::facts::Address;

/// The names in an action have been checked to be letters and digits.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Action {
    Unbridge { bridge: String, members: Vec<String> },
    Address { interface: String, address: Address, before: Option<Address> },
    KeepMacAwake { minutes: u64 },
    RaiseWiredLimit { mib: u64 },
    KeepLinuxAwake,
    LoadUverbs,
    RaiseMemlock,
}

/// The shell functions that actions call, each after those that it calls itself.
pub(super) const FUNCTIONS: [(&str, &str); 5] = [
    (
        "put",
        r#"# put FILE LINE...
put() {
    file=${DESTDIR:-}$1
    shift
    mkdir -p "${file%/*}"
    printf '%s\n' "$@" >"$file"
    chmod 644 "$file"
}"#,
    ),
    (
        "remove",
        r#"remove() {
    rm -f "${DESTDIR:-}$1"
}"#,
    ),
    (
        "keep",
        r#"# keep NAME COMMAND: runs it now, at each start, and every 30 s in case macOS has reset what it sets.
keep() {
    launchctl bootout "system/pyrosome.$1" 2>/dev/null || true
    sh -c "$2"
    put "/Library/LaunchDaemons/pyrosome.$1.plist" \
        '<?xml version="1.0" encoding="UTF-8"?>' \
        '<plist version="1.0"><dict>' \
        "<key>Label</key><string>pyrosome.$1</string>" \
        "<key>ProgramArguments</key><array><string>/bin/sh</string><string>-c</string><string>$2</string></array>" \
        '<key>RunAtLoad</key><true/>' \
        '<key>StartInterval</key><integer>30</integer>' \
        '</dict></plist>'
    launchctl bootstrap system "${DESTDIR:-}/Library/LaunchDaemons/pyrosome.$1.plist"
}"#,
    ),
    (
        "forget",
        r#"forget() {
    launchctl bootout "system/pyrosome.$1" 2>/dev/null || true
    remove "/Library/LaunchDaemons/pyrosome.$1.plist"
}"#,
    ),
    (
        "switch_service",
        r#"# switch_service DEVICE on|off: goes by the device, since the service's name depends on the language.
switch_service() {
    networksetup -listnetworkserviceorder |
        awk -v device="Device: $1)" 'index($0, device) { print name } { name = $0; sub(/^\([^)]*\) /, "", name) }' |
        while IFS= read -r name; do networksetup -setnetworkserviceenabled "$name" "$2"; done
}"#,
    ),
];

const LIMITS: &str = "/etc/security/limits.d/90-pyrosome.conf";
const SYSTEMD_LIMITS: [&str; 2] =
    ["/etc/systemd/system.conf.d/90-pyrosome.conf", "/etc/systemd/user.conf.d/90-pyrosome.conf"];
const MODULES: &str = "/etc/modules-load.d/pyrosome.conf";

impl Action {
    /// The lines that make it, and those that undo it. Either may run twice.
    pub fn lines(&self) -> [Vec<String>; 2] {
        match self {
            Self::Unbridge { bridge, members } => {
                let each = |command| {
                    format!("printf \"%s\\n\" {} | while read -r port; do {command}; done", members.join(" "))
                };
                let holds_it = format!("ifconfig {bridge} | grep -q \"member: $port \"");
                let release = each(format!("if {holds_it}; then ifconfig {bridge} deletem \"$port\"; fi"));
                let rejoin = each(format!("{holds_it} || ifconfig {bridge} addm \"$port\""));
                let [off, on] = ["off", "on"].map(|state| format!("switch_service {bridge} {state}"));
                let keep = format!("keep {bridge} '{release}'");
                [vec![off, "# shellcheck disable=SC2016".into(), keep], vec![format!("forget {bridge}"), on, rejoin]]
            }
            Self::Address { interface, address, before } => {
                let (ip, netmask) = (address.ip, address.netmask.to_bits());
                let has_it = format!("ifconfig {interface} | grep -qF \"inet {ip} netmask {netmask:#010x}\"");
                let delete = format!("if {has_it}; then ifconfig {interface} inet {ip} delete; fi");
                let restore = before.map(|before| before.command(interface));
                [
                    vec![format!("keep {interface} '{has_it} || {} up'", address.command(interface))],
                    [format!("forget {interface}"), delete].into_iter().chain(restore).collect(),
                ]
            }
            Self::KeepMacAwake { minutes } => [0, *minutes].map(|minutes| vec![format!("pmset -c sleep {minutes}")]),
            Self::RaiseWiredLimit { mib } => [
                vec![format!("keep wired-limit 'sysctl iogpu.wired_limit_mb={mib}'")],
                vec!["forget wired-limit".into(), "sysctl iogpu.wired_limit_mb=0".into()],
            ],
            Self::KeepLinuxAwake => {
                ["mask", "unmask"].map(|verb| vec![format!("systemctl {verb} sleep.target suspend.target")])
            }
            Self::LoadUverbs => [
                vec!["modprobe ib_uverbs".into(), format!("put {MODULES} ib_uverbs")],
                vec![format!("remove {MODULES}")],
            ],
            Self::RaiseMemlock => {
                let mut lines = vec![format!("put {LIMITS} '* - memlock unlimited' 'root - memlock unlimited'")];
                lines.extend(SYSTEMD_LIMITS.map(|path| format!("put {path} '[Manager]' DefaultLimitMEMLOCK=infinity")));
                lines.push("echo 'The memlock limit holds for new logins, and for services after a restart.'".into());
                [lines, [LIMITS].iter().chain(&SYSTEMD_LIMITS).map(|path| format!("remove {path}")).collect()]
            }
        }
    }
}
