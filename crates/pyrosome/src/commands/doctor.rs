use crate::args::{DoctorArgs, NodeUrl};
use crate::table::{sections, table};
use anyhow::{Result, bail};
use pyrosome_cluster::{Inventories, inventory_without_node};
use pyrosome_probe::{ClusterView, Diagnosis, Examination, Finding, Severity, diagnose, host_name, machine_id};

pub async fn main(args: DoctorArgs) -> Result<()> {
    let examination = if args.from.is_empty() { examine(&args.node).await? } else { Examination::load(&args.from)? };
    if let Some(folder) = &args.save {
        examination.save(folder)?;
        super::note(format!("Saved in {}", folder.display()));
    }
    let diagnosis = diagnose(&examination);
    let printed = super::print(match (args.fix_script, args.json) {
        (true, _) => diagnosis.fix_script(),
        (_, true) => serde_json::to_string_pretty(&diagnosis)?,
        _ => describe(&diagnosis),
    });
    match diagnosis.findings.iter().filter(|finding| finding.severity == Severity::Error).count() {
        0 => printed,
        1 => bail!("1 finding is an error"),
        count => bail!("{count} findings are errors"),
    }
}

/// This host comes first. A node that runs here speaks for it, since that node's limits are the ones that count.
async fn examine(node: &NodeUrl) -> Result<Examination> {
    let (client, mut examination) = (node.client()?, Examination::default());
    if node.given()?.is_some() || client.is_alive().await {
        let Inventories { inventories, silent, .. } = client.inventories().await?;
        let mut cluster: ClusterView = client.status().await?;
        cluster.silent = silent;
        examination = Examination { inventories, cluster: Some(cluster) };
    }
    let here = Some(machine_id());
    if examination.inventories.iter().all(|inventory| inventory.machine != here) {
        let inventory = inventory_without_node(host_name()).await;
        examination.inventories.push(inventory.map_err(anyhow::Error::msg)?);
    }
    examination.inventories.sort_by_key(|inventory| inventory.machine != here);
    Ok(examination)
}

fn describe(diagnosis: &Diagnosis) -> String {
    let finding = |Finding { code, severity, host, message, evidence, fix, .. }: &Finding| {
        let details = [("seen", evidence), ("fix", fix)].into_iter().filter(|(_, text)| !text.is_empty());
        let details: String = details.map(|(title, text)| format!("\n    {title}: {text}")).collect();
        format!("{severity} [{}] {host}: {message}{details}", code.name())
    };
    let findings = diagnosis.findings.iter().map(finding).collect::<Vec<_>>().join("\n");
    sections([
        ("Hosts", table(diagnosis.hosts.iter().map(|host| host.row()))),
        ("GPUs", table(diagnosis.hosts.iter().flat_map(|host| host.gpu_rows()))),
        ("Cables", table(diagnosis.cable_matrix().into_iter())),
        ("Findings", if findings.is_empty() { "none".to_owned() } else { findings }),
    ])
}
