//! Loading and unloading from any node: find the files, place the model, and hand the plan to its owner.

use crate::calls::{Call, InstanceCall};
use crate::files::Holding;
use crate::instance::{Record, Spec};
use crate::membership::Member;
use crate::placement::{Candidate, place};
use crate::{Error, InstanceState, InstanceStatus, Node, Options, Split, TransportChoice};
use futures_util::future::join_all;
use pyrosome_checkpoint::Model;
use pyrosome_store::ModelName;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

type Holdings = BTreeMap<String, Result<Holding, Error>>;

impl Record {
    /// Whether the instance meets every explicit choice in `options`.
    fn obeys(&self, options: &Options) -> bool {
        let status = &self.status;
        let named = |(id, rank): (&String, &crate::RankStatus)| {
            options.on.iter().any(|name| name.trim() == id || name.trim().eq_ignore_ascii_case(&rank.node))
        };
        (options.split == Split::Auto || options.split == status.split)
            && (options.transport == TransportChoice::Auto || options.transport == self.options.transport)
            && options
                .nodes
                .or(Some(options.on.len()).filter(|&count| count > 0))
                .is_none_or(|count| count == self.nodes.len())
            && (options.on.is_empty() || self.nodes.iter().zip(&status.ranks).all(named))
            && options.kv_type.is_none_or(|kv_type| kv_type == status.kv_type)
            && options.context.is_none_or(|context| context == status.context)
    }
}

impl Node {
    /// Loads a model, downloading it where needed, and returns once it is ready or has failed.
    pub async fn load(
        &self,
        model: ModelName,
        options: Options,
        aliases: Vec<String>,
    ) -> Result<InstanceStatus, Error> {
        Ok(self.launch(Spec { model, options, aliases, download: true }).await?.1)
    }

    /// Removes the instances with this model name, alias or id.
    pub async fn unload(&self, name: &str) -> Result<(), Error> {
        self.refresh().await;
        let records = self.records_named(name);
        if records.is_empty() {
            return Err(Error::NotLoaded(name.to_owned()));
        }
        join_all(records.iter().map(|record| self.remove(record))).await.into_iter().collect()
    }

    /// Every name that a request may use: those of instances, and of the files on any node.
    pub async fn models(&self) -> Vec<String> {
        self.refresh().await;
        let members = self.members_up();
        let lists =
            join_all(members.iter().map(|member| self.ask::<Vec<String>>(&member.report.node.id, Call::ListModels)));
        let mut names: BTreeSet<String> = lists.await.into_iter().flatten().flatten().collect();
        for Record { status, .. } in self.records() {
            names.extend(status.aliases.into_iter().chain([status.model]));
        }
        names.into_iter().collect()
    }

    fn records(&self) -> Vec<Record> {
        self.members_up().into_iter().flat_map(|member| member.report.instances).collect()
    }

    /// Those that have not failed come first.
    pub(crate) fn records_named(&self, name: &str) -> Vec<Record> {
        let canonical = ModelName::parse(name).map_or_else(|_| name.trim().to_owned(), |model| model.to_string());
        let mut records = self.records();
        records.retain(|record| record.status.answers_to(name.trim()) || record.status.answers_to(&canonical));
        records.sort_by_key(|record| record.status.state == InstanceState::Failed);
        records
    }

    async fn remove(&self, record: &Record) -> Result<(), Error> {
        self.ask(&record.owner, Call::Instance(record.status.id.clone(), InstanceCall::Unload)).await
    }

    pub(crate) async fn await_ready(
        &self,
        owner: &str,
        id: &str,
        aliases: Vec<String>,
    ) -> Result<InstanceStatus, Error> {
        self.ask(owner, Call::Instance(id.to_owned(), InstanceCall::AwaitReady { aliases })).await
    }

    /// The owner and id of a running instance of the model, if there is one.
    async fn running(&self, spec: &Spec) -> Result<Option<(String, String)>, Error> {
        self.refresh().await;
        let name = spec.model.to_string();
        let running = |name: &str| {
            self.records_named(name).into_iter().find(|record| record.status.state != InstanceState::Failed)
        };
        let found = running(&name);
        for alias in &spec.aliases {
            if let Some(other) =
                running(alias).filter(|other| found.as_ref().is_none_or(|own| own.status.id != other.status.id))
            {
                let reason =
                    format!("the alias {alias:?} already names {}; unload that, or choose another", other.status.model);
                return Err(Error::Placement { model: name, reason });
            }
        }
        match found {
            Some(record) if !record.obeys(&spec.options) => Err(Error::Conflict(name)),
            found => Ok(found.map(|record| (record.owner, record.status.id))),
        }
    }

    /// Gives the owner and the status of a ready instance.
    pub(crate) async fn launch(&self, spec: Spec) -> Result<(String, InstanceStatus), Error> {
        let aliases = spec.aliases.clone();
        let (owner, id) = match self.running(&spec).await? {
            Some(found) => found,
            None => {
                let (model, holdings) = self.survey(&spec).await?;
                // Requests that arrive together must not each place the model.
                let _turn = self.0.placing.lock().await;
                match self.running(&spec).await? {
                    Some(found) => found,
                    None => self.place_and_start(spec, &model, &holdings).await?,
                }
            }
        };
        let status = self.await_ready(&owner, &id, aliases).await?;
        Ok((owner, status))
    }

    /// Asks every node for its copy of the model. If none has one, this node downloads it.
    async fn survey(&self, spec: &Spec) -> Result<(Model, Holdings), Error> {
        let inspect = async |node: String, download: bool| {
            let holding = self.ask(&node, Call::Inspect { model: spec.model.clone(), download }).await;
            (node, holding)
        };
        let everyone = || {
            let nodes = self.members_up().into_iter().map(|member| member.report.node.id);
            join_all(nodes.map(|node| inspect(node, false)).collect::<Vec<_>>())
        };
        let description = |holdings: &Holdings| {
            holdings.get(&self.0.id).into_iter().chain(holdings.values()).find_map(|holding| match holding {
                Ok(Holding::Has(model)) if model.is_valid() => Some(Model::clone(model)),
                _ => None,
            })
        };
        let mut holdings: Holdings = everyone().await.into_iter().collect();
        if description(&holdings).is_none() && spec.download {
            self.inspect(&spec.model, true).await?;
            // Nodes on one host may share the folder that it went to.
            holdings = everyone().await.into_iter().collect();
        }
        match description(&holdings) {
            Some(model) => Ok((model, holdings)),
            None => {
                Err(holdings.into_values().find_map(Result::err).unwrap_or(Error::UnknownModel(spec.model.to_string())))
            }
        }
    }

    async fn place_and_start(&self, spec: Spec, model: &Model, holdings: &Holdings) -> Result<(String, String), Error> {
        let name = spec.model.to_string();
        let candidate = |member: Member| candidate(member, model, holdings, spec.download);
        let nodes: Vec<_> = self.members_up().into_iter().map(candidate).collect();
        let plan =
            place(model, &nodes, &spec.options).map_err(|reason| Error::Placement { model: name.clone(), reason })?;
        for failed in self.records_named(&name) {
            // If its owner is gone, so is the record.
            let _ = self.remove(&failed).await;
        }
        let owner = plan.ranks[0].0.id.clone();
        let id = self.ask(&owner, Call::Start(Box::new((spec, plan)))).await?;
        Ok((owner, id))
    }
}

fn candidate(member: Member, model: &Model, holdings: &Holdings, download: bool) -> Candidate {
    let node = member.report.node;
    let holding = holdings.get(&node.id);
    let unfit = match holding {
        _ if !node.worker => Some("runs with --no-worker".to_owned()),
        Some(Ok(Holding::Has(own))) if **own == *model => None,
        Some(Ok(Holding::Has(_))) => Some("has different files under that name".to_owned()),
        Some(Ok(Holding::Lacks { can_download: true })) if download => None,
        Some(Ok(Holding::Lacks { .. })) | None => Some("does not have its files".to_owned()),
        Some(Err(error)) => Some(format!("cannot use it ({error})")),
    };
    Candidate {
        has_files: matches!(holding, Some(Ok(Holding::Has(_)))),
        id: node.id,
        name: node.name,
        host: node.host,
        free_bytes: node.free_bytes,
        threads: node.threads,
        round_trip: member.round_trip.unwrap_or(Duration::MAX),
        unfit,
    }
}
