//! Ollama's layout: `manifests/HOST/NAMESPACE/MODEL/TAG` lists layers, which lie in `blobs` under their digests.

use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::{Described, read_json};
use crate::hash::is_hex;
use crate::name::as_word;
use crate::{Error, Location, disk, variant};

const LAYER_TYPE: &str = "application/vnd.ollama.image.";

#[derive(Deserialize)]
struct Manifest {
    layers: Vec<Layer>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Layer {
    media_type: String,
    digest: String,
    size: u64,
}

impl Layer {
    /// `None` until it has been downloaded.
    fn blob(&self, root: &Path) -> Result<Option<PathBuf>, Error> {
        let Some(hash) = self.digest.strip_prefix("sha256:").filter(|hash| is_hex(hash, &[64])) else {
            return Ok(None);
        };
        let path = root.join("blobs").join(format!("sha256-{hash}"));
        Ok((disk::size_of_file(&path)? == Some(self.size)).then_some(path))
    }
}

pub(super) fn list(root: &Path) -> Result<Vec<Described>, Error> {
    let (manifests, mut all) = (root.join("manifests"), Vec::new());
    for host in disk::list(&manifests)?.folders {
        for namespace in disk::list(&manifests.join(&host))?.folders {
            let folder = manifests.join(&host).join(&namespace);
            for name in disk::list(&folder)?.folders {
                let model = match (host.as_str(), namespace.as_str()) {
                    ("registry.ollama.ai", "library") => as_word(&name),
                    _ => format!("{}/{}", as_word(&namespace), as_word(&name)),
                };
                for tag in disk::list(&folder.join(&name))?.files.iter().filter(|tag| !tag.starts_with('.')) {
                    if let Some(manifest) = read_json(&folder.join(&name).join(tag))? {
                        all.extend(describe(root, &model, &as_word(tag), &manifest)?);
                    }
                }
            }
        }
    }
    Ok(all)
}

/// `None` for one whose weights are not here, such as those that run in Ollama's cloud.
fn describe(root: &Path, model: &str, tag: &str, manifest: &Manifest) -> Result<Option<Described>, Error> {
    let layers =
        |kind| manifest.layers.iter().filter(move |layer| layer.media_type.strip_prefix(LAYER_TYPE) == Some(kind));
    let Some(weights) = layers("model").chain(layers("tensor")).next() else { return Ok(None) };
    let Some(path) = weights.blob(root)? else { return Ok(None) };
    let flaw = match layers("model").count() {
        0 => Some("Ollama keeps it as single tensors"),
        1 => layers("adapter").next().map(|_| "Ollama adds an adapter to it"),
        _ => Some("Ollama keeps it in several parts"),
    };
    let mut files = vec![(variant::ollama_file(tag), path)];
    if let Some(projector) = layers("projector").next() {
        let Some(path) = projector.blob(root)? else { return Ok(None) };
        files.push((format!("mmproj-{}", variant::ollama_file(tag)), path));
    }
    Ok(Some(Described { model: model.to_owned(), files, flaw, location: Location::Ollama }))
}
