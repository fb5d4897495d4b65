//! Finding nodes by mDNS. An announcement proves nothing: it only says where to try the cluster key.

use crate::addresses::{Announcement, MAX_STRANGERS};
use crate::mesh::Mesh;
use crate::runtime::spawn;
use crate::tcp::{PROTOCOL, WRONG_KEY, wrong_protocol};
use mdns_sd::{IfKind, ResolvedService, ServiceDaemon, ServiceEvent, ServiceInfo};
use pyrosome_comm::ClusterKey;
use std::sync::Arc;
use std::time::Duration;

const SERVICE: &str = "_pyrosome._tcp.local.";
const MAX_ADDRESSES: usize = 16;
const GOODBYE_DEADLINE: Duration = Duration::from_millis(500);

fn read(service: &ResolvedService, own_cluster: &str) -> Option<Announcement> {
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
    let (id, name) = (text("id")?.to_owned(), text("name")?.replace(char::is_control, ""));
    Some(Announcement { id, incarnation: text("start")?.parse().ok()?, name, addresses, mismatch })
}

pub struct Discovery {
    daemon: ServiceDaemon,
    service_name: String,
}

impl Discovery {
    /// Announces the node and looks for others: on every interface, or on that of a given `--listen` address.
    pub fn start(mesh: Arc<Mesh>, key: &ClusterKey) -> Result<Self, mdns_sd::Error> {
        let profile = &mesh.profile;
        let daemon = ServiceDaemon::new()?;
        daemon.set_ip_check_interval(1)?;
        daemon.disable_interface(IfKind::All)?;
        let listen = profile.listen.ip();
        daemon.enable_interface(if listen.is_unspecified() { IfKind::IPv4 } else { IfKind::Addr(listen) })?;

        let cluster: String = key.derive(b"pyrosome discovery")[..8].iter().map(|byte| format!("{byte:02x}")).collect();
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

        let (events, own_name) = (daemon.browse(SERVICE)?, service_name.clone());
        spawn(async move {
            while let Ok(event) = events.recv_async().await {
                let (name, announcement) = match event {
                    ServiceEvent::ServiceResolved(found) => (found.get_fullname().to_owned(), read(&found, &cluster)),
                    ServiceEvent::ServiceRemoved(_, name) => (name, None),
                    _ => continue,
                };
                mesh.rewire(|state| {
                    let announced = &mut state.addresses.announced;
                    announced.remove(&name);
                    let is_kept = name != own_name && announced.len() < MAX_STRANGERS;
                    announced.extend(announcement.filter(|_| is_kept).map(|announcement| (name, announcement)));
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
