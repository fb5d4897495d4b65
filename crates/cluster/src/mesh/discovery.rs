//! Finding nodes by mDNS. An announcement proves nothing: it only says where to try the cluster key.

use super::MAX_STRANGERS;
use super::handshake::{PROTOCOL, WRONG_KEY, wrong_protocol};
use crate::Node;
use mdns_sd::{IfKind, ResolvedService, ServiceDaemon, ServiceEvent, ServiceInfo};
use std::net::SocketAddr;
use std::time::Duration;

const SERVICE: &str = "_pyrosome._tcp.local.";
const MAX_ADDRESSES: usize = 16;
const GOODBYE_DEADLINE: Duration = Duration::from_millis(500);

pub(super) struct Sighting {
    pub id: String,
    pub incarnation: u64,
    pub name: String,
    pub addresses: Vec<SocketAddr>,
    /// Why there is no point in dialing it.
    pub mismatch: Option<String>,
}

impl Sighting {
    fn new(service: &ResolvedService, own_cluster: &str) -> Option<Self> {
        let text = |key| service.get_property_val_str(key);
        let mut addresses: Vec<_> =
            service.get_addresses_v4().into_iter().map(|ip| (ip, service.get_port()).into()).collect();
        addresses.sort();
        addresses.truncate(MAX_ADDRESSES);
        let mismatch = match text("protocol")?.parse().ok()? {
            _ if text("cluster")? != own_cluster => Some(WRONG_KEY.to_owned()),
            PROTOCOL => None,
            other => Some(wrong_protocol(other)),
        };
        let name = text("name")?.replace(char::is_control, "");
        Some(Self { id: text("id")?.to_owned(), incarnation: text("start")?.parse().ok()?, name, addresses, mismatch })
    }
}

pub(crate) struct Discovery {
    daemon: ServiceDaemon,
    service_name: String,
}

impl Discovery {
    /// Announces the node and looks for others: on every interface, or on that of a given `--listen` address.
    pub fn start(node: &Node) -> Result<Self, mdns_sd::Error> {
        let profile = &node.0.profile;
        let daemon = ServiceDaemon::new()?;
        daemon.set_ip_check_interval(1)?;
        daemon.disable_interface(IfKind::All)?;
        let listen = profile.listen.ip();
        daemon.enable_interface(if listen.is_unspecified() { IfKind::IPv4 } else { IfKind::Addr(listen) })?;

        let cluster: String =
            node.0.config.key.derive(b"pyrosome discovery")[..8].iter().map(|byte| format!("{byte:02x}")).collect();
        let (protocol, start) = (PROTOCOL.to_string(), profile.incarnation.to_string());
        let facts = [
            ("id", &profile.id),
            ("start", &start),
            ("name", &profile.name),
            ("protocol", &protocol),
            ("cluster", &cluster),
        ];
        // Each start has a name of its own, so there is no conflict to probe for and no stale record to outlast.
        let label = format!("{}-{:x}", profile.id, profile.incarnation);
        let service =
            ServiceInfo::new(SERVICE, &label, &format!("{label}.local."), (), profile.listen.port(), &facts[..])?;
        let mut service = service.enable_addr_auto();
        service.set_requires_probe(false);
        let service_name = service.get_fullname().to_owned();
        daemon.register(service)?;

        let (events, node, own_name) = (daemon.browse(SERVICE)?, node.clone(), service_name.clone());
        tokio::spawn(async move {
            while let Ok(event) = events.recv_async().await {
                node.update(|state| {
                    let sightings = &mut state.mesh.sightings;
                    match event {
                        ServiceEvent::ServiceResolved(service) if service.get_fullname() != own_name => {
                            sightings.remove(service.get_fullname());
                            let sighting =
                                Sighting::new(&service, &cluster).filter(|_| sightings.len() < MAX_STRANGERS);
                            sightings.extend(sighting.map(|sighting| (service.get_fullname().to_owned(), sighting)));
                        }
                        ServiceEvent::ServiceRemoved(_, name) => _ = sightings.remove(&name),
                        _ => {}
                    }
                });
            }
        });
        Ok(Self { daemon, service_name })
    }

    /// Tells the network that the node is gone.
    pub async fn stop(&self) {
        if let Ok(done) = self.daemon.unregister(&self.service_name) {
            let _ = tokio::time::timeout(GOODBYE_DEADLINE, done.recv_async()).await;
        }
        let _ = self.daemon.shutdown();
    }
}
