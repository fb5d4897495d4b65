//! The tiny models in the program, with the logits that transformers gives for them.

use crate::device::RankDevice;
use crate::native::{Leader, Rank};
use crate::{Error, KvType, RankConfig};
use pyrosome_checkpoint::{Capacity, Checkpoint, Family, Files, Layout, Mixer, Model};
use pyrosome_comm::Group;
use serde::Deserialize;
use std::io;
use std::path::Path;
use std::sync::Arc;

/// Room for the longest reference, several times over.
const CAPACITY: Capacity = Capacity { context: 768, pool_tokens: 4096, step_tokens: 512, sequences: 16 };

/// Names and contents. The first is the one to open.
#[derive(Clone, Copy)]
pub(super) struct Embedded(pub &'static [(&'static str, &'static [u8])]);

/// The models whose operations a tiny one has.
#[derive(Clone, Copy)]
enum Coverage {
    Family(Family),
    /// A GPU has an attention kernel for each width of keys, and none for the narrow heads of the families' models.
    KeySize(usize),
}

pub(super) struct TinyModel {
    pub name: &'static str,
    coverage: Coverage,
    pub files: Embedded,
    reference: &'static [u8],
}

#[derive(Deserialize)]
pub(super) struct Reference {
    pub tokens: Vec<u32>,
    /// By position.
    pub logits: Vec<(usize, Vec<f32>)>,
}

macro_rules! fixture {
    ($($part:expr),+) => {
        include_bytes!(concat!("../../../../tests/fixtures/", $($part),+))
    };
}

macro_rules! safetensors {
    ($folder:literal, $name:literal, $coverage:expr) => {
        TinyModel {
            name: $name,
            coverage: $coverage,
            files: Embedded(&[
                ("config.json", fixture!($folder, "/", $name, "/config.json")),
                ("model.safetensors", fixture!($folder, "/", $name, "/model.safetensors")),
            ]),
            reference: fixture!("references/", $name, ".json"),
        }
    };
}

macro_rules! gguf {
    ($folder:literal, $name:literal, $coverage:expr) => {
        TinyModel {
            name: $name,
            coverage: $coverage,
            files: Embedded(&[("model.gguf", fixture!($folder, "/", $name, "-f32.gguf"))]),
            reference: fixture!("references/", $name, ".json"),
        }
    };
}

pub(super) static HEAD_64: TinyModel = gguf!("check", "head-64", Coverage::KeySize(64));
pub(super) static HEAD_128: TinyModel = safetensors!("check", "head-128", Coverage::KeySize(128));
pub(super) static Q4_K_LLAMA: Embedded = Embedded(&[("model.gguf", fixture!("models/llama-q4k.gguf"))]);

pub(super) static MODELS: [&TinyModel; 29] = [
    &gguf!("models", "llama-8x2", Coverage::Family(Family::Llama)),
    &safetensors!("families", "mistral", Coverage::Family(Family::Mistral)),
    &safetensors!("families", "mixtral", Coverage::Family(Family::Mixtral)),
    &safetensors!("families", "qwen2", Coverage::Family(Family::Qwen2)),
    &safetensors!("families", "qwen3", Coverage::Family(Family::Qwen3)),
    &safetensors!("families", "qwen3-moe", Coverage::Family(Family::Qwen3Moe)),
    &safetensors!("families", "qwen3.5", Coverage::Family(Family::Qwen35)),
    &safetensors!("families", "qwen3.5-moe", Coverage::Family(Family::Qwen35Moe)),
    &safetensors!("families", "qwen3-next", Coverage::Family(Family::Qwen3Next)),
    &gguf!("models", "granite", Coverage::Family(Family::GraniteMoe)),
    &safetensors!("families", "gpt-oss", Coverage::Family(Family::GptOss)),
    &safetensors!("families", "deepseek-v2", Coverage::Family(Family::DeepSeek)),
    &safetensors!("families", "deepseek-v3", Coverage::Family(Family::DeepSeek)),
    &safetensors!("families", "kimi-k2", Coverage::Family(Family::DeepSeek)),
    &safetensors!("families", "glm4-moe", Coverage::Family(Family::Glm4Moe)),
    &safetensors!("families", "ministral3", Coverage::Family(Family::Mistral)),
    &safetensors!("families", "qwen4", Coverage::Family(Family::Qwen4)),
    &safetensors!("families", "gemma3", Coverage::Family(Family::Gemma3)),
    &safetensors!("families", "gemma4", Coverage::Family(Family::Gemma4)),
    &safetensors!("families", "gemma4-moe", Coverage::Family(Family::Gemma4)),
    &safetensors!("families", "minimax-m2", Coverage::Family(Family::MiniMaxM2)),
    &safetensors!("families", "nemotron-h", Coverage::Family(Family::NemotronH)),
    &safetensors!("families", "nemotron-h-moe", Coverage::Family(Family::NemotronH)),
    &safetensors!("families", "glm-dsa", Coverage::Family(Family::DeepSeekV32)),
    &safetensors!("families", "deepseek-v4", Coverage::Family(Family::DeepSeekV4)),
    &safetensors!("families", "step3.5", Coverage::Family(Family::Step35)),
    &HEAD_64,
    &HEAD_128,
    &safetensors!("check", "head-576", Coverage::KeySize(576)),
];

impl Embedded {
    fn find(&self, path: &Path) -> io::Result<&'static [u8]> {
        let found = self.0.iter().find(|(name, _)| path.ends_with(name));
        found.map(|&(_, bytes)| bytes).ok_or_else(|| io::ErrorKind::NotFound.into())
    }

    /// Safetensors are held as F32, in which transformers computed.
    pub fn open(self) -> Result<Checkpoint, Error> {
        let name = self.0[0].0;
        Ok(Checkpoint::open_files(Arc::new(self), Path::new(name), name.ends_with(".json").then_some("F32"))?)
    }

    pub fn load(self, device: RankDevice, kv_type: KvType, capacity: Capacity) -> Result<Leader, Error> {
        let checkpoint = self.open()?;
        let model = checkpoint.model().clone();
        let config =
            RankConfig { layout: Layout::tensor(&model, &[1]), model, kv_type, capacity, overlaps_sums: false };
        Ok(Leader::new(Rank::load(&checkpoint, config, Group::solo(), device)?))
    }
}

impl Files for Embedded {
    fn size(&self, path: &Path) -> io::Result<u64> {
        Ok(self.find(path)?.len() as u64)
    }

    fn read_at(&self, path: &Path, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        let mut rest = self.find(path)?.get(offset as usize..).unwrap_or_default();
        io::Read::read_exact(&mut rest, bytes)
    }

    fn names(&self, _: &Path) -> io::Result<Vec<String>> {
        Ok(self.0.iter().map(|&(name, _)| name.to_owned()).collect())
    }
}

impl TinyModel {
    pub fn stands_for(&self, Model { config, libllama, .. }: &Model) -> bool {
        // GGUF calls Mixtral a Llama.
        let family = match config.family {
            Family::Llama if config.experts().is_some() => Family::Mixtral,
            family => family,
        };
        match self.coverage {
            Coverage::Family(own) => own == family && libllama.is_none(),
            Coverage::KeySize(size) => config.mixers().filter_map(Mixer::attended_sizes).any(|[keys, _]| keys == size),
        }
    }

    pub fn reference(&self) -> Reference {
        serde_json::from_slice(self.reference).expect("the tests read every built-in reference")
    }

    pub fn load(&self, device: RankDevice, kv_type: KvType) -> Result<Leader, Error> {
        self.files.load(device, kv_type, CAPACITY)
    }
}
