//! A runner's life under libllama.

use super::{Loaded, ToNode, ToRunner, lead};
use crate::llama::{Decoder, Encoder, Share};
use crate::native::Leader;
use crate::{Error, RankConfig};
use pyrosome_checkpoint::{Checkpoint, Disk, first_gguf_part};
use pyrosome_comm::{Group, Transport};
use pyrosome_ggml::Device;
use std::rc::Rc;
use std::sync::mpsc::Receiver;

pub(super) struct LibllamaRank<'r> {
    /// Only rank 0 needs it.
    pub checkpoint: Option<&'r Checkpoint>,
    pub config: RankConfig,
    pub group: Group,
    pub device: Rc<Device>,
    pub threads: usize,
    pub links: Vec<(Transport, Option<String>)>,
    pub draft: Option<Leader>,
}

impl LibllamaRank<'_> {
    pub fn run(self, commands: &Receiver<ToRunner>, node: &ToNode) -> Result<(), Error> {
        let Self { checkpoint, config, group, device, threads, links, draft } = self;
        let (leads, reporter) = (group.rank() == 0, node.clone());
        let on_fatal = Box::new(move |error| reporter.fail(&error));
        let share = Share::agree(&config, group, &device, node.meter.clone())?;
        let (weight_bytes, read_bytes) = (share.weight_bytes(), share.read_bytes());
        let gpu_bytes = if device.is_gpu() { share.device_bytes() } else { 0 };
        let loaded = Loaded { weight_bytes, gpu_bytes, read_bytes, links };
        if !leads {
            // Its weights are still to come, but the instance waits for rank 0, which sends them.
            node.send_ready(loaded)?;
            return share.follow(&device, on_fatal);
        }
        let checkpoint = checkpoint.ok_or(Error::DifferentModel)?;
        if checkpoint.model().clone().for_libllama(&Disk, checkpoint.path())? != config.model {
            return Err(Error::DifferentModel);
        }
        let llama = share.lead(&first_gguf_part(checkpoint.path()), &device, threads, on_fatal)?;
        if config.model.libllama.as_ref().is_some_and(|libllama| libllama.pooling.is_some()) {
            lead(Encoder::new(llama), None, loaded, commands, node)
        } else {
            lead(Decoder::new(llama), draft, loaded, commands, node)
        }
    }
}
