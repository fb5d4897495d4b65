//! Finds each weight that a config implies among a format's tensors.

use crate::encoding::Encoding;
use crate::error::quoted;
use crate::quantize::Recipe;
use crate::read::{Place, Position, Tensor};
use crate::source::Entries;
use crate::view::Name;
use crate::{Config, DataType, Model, Problem, TensorInfo, Weight};
use std::collections::{BTreeMap, BTreeSet};

/// The tensors that a model's files list.
pub(crate) trait Table {
    /// The tensor of that name, which must have that shape. Every name that it takes is added to `used`.
    fn find(&self, name: &str, shape: [usize; 3], used: &mut BTreeSet<String>) -> Result<Option<Tensor>, Problem>;

    fn names(&self) -> impl Iterator<Item = &String>;
}

impl Table for Entries {
    fn find(&self, name: &str, shape: [usize; 3], used: &mut BTreeSet<String>) -> Result<Option<Tensor>, Problem> {
        let Some(entry) = self.get(name) else { return Ok(None) };
        check_shape(name, entry.shape, shape)?;
        used.insert(name.to_owned());
        let position = Position { file: entry.file, offset: entry.offset };
        Ok(Some(Tensor { position, encoding: Encoding::Ggml(entry.data_type), columns: shape[0], scales: None }))
    }

    fn names(&self) -> impl Iterator<Item = &String> {
        self.keys()
    }
}

/// A stack may be listed as one tall matrix, which has the same bytes.
pub(crate) fn check_shape(name: &str, found: [usize; 3], expected: [usize; 3]) -> Result<(), Problem> {
    let [columns, rows, matrices] = expected;
    if found == expected || found == [columns, rows.saturating_mul(matrices), 1] {
        return Ok(());
    }
    Err(Problem::Corrupt(format!("tensor {name} is {found:?}, but its config implies {expected:?}")))
}

/// Places every weight, at the first of its `names` that fits, and refuses tensors that the config does not explain.
pub(crate) fn bind(
    config: &Config,
    table: &impl Table,
    names: impl Fn(Weight) -> Vec<Name>,
) -> Result<BTreeMap<Weight, Place>, Problem> {
    config.validate()?;
    let (mut places, mut used) = (BTreeMap::new(), BTreeSet::new());
    for weight in Weight::all(config) {
        let (names, shape) = (names(weight), weight.shape(config));
        let mut found = names.iter().filter_map(|name| place(table, weight, shape, name, &mut used).transpose());
        match found.next().map(|first| first.or_else(|problem| found.find_map(Result::ok).ok_or(problem))) {
            Some(place) => drop(places.insert(weight, place?)),
            None if weight.is_optional() => {}
            None => return Err(lacks(&names.first().map_or(format!("for {weight:?}"), |name| name.tensor.clone()))),
        }
    }
    match table.names().find(|name| !used.contains(*name)) {
        Some(extra) => {
            Err(Problem::Unsupported(format!("it has a tensor {} that its family does not use", quoted(extra))))
        }
        None => Ok(places),
    }
}

pub(crate) fn lacks(name: &str) -> Problem {
    Problem::Corrupt(format!("it has no tensor {}", name.replace('*', "0")))
}

fn place(
    table: &impl Table,
    weight: Weight,
    shape: [usize; 3],
    name: &Name,
    used: &mut BTreeSet<String>,
) -> Result<Option<Place>, Problem> {
    let view = name.view(shape);
    let count = if name.tensor.contains('*') { shape[2] } else { 1 };
    let matrices = if name.shift.is_some() { 1 } else { shape[2] / count };
    let mut tensors: Vec<Tensor> = Vec::new();
    for index in 0..count {
        let name = name.tensor.replace('*', &index.to_string());
        match table.find(&name, [view.columns.of, view.rows.of, matrices], used)? {
            Some(tensor) if index > 0 && tensor.encoding != tensors[0].encoding => {
                return Err(Problem::Unsupported(format!(
                    "tensor {name} differs in type from the layer's first expert"
                )));
            }
            Some(tensor) => tensors.push(tensor),
            None if index == 0 => return Ok(None),
            None => return Err(lacks(&name)),
        }
    }
    let stored = tensors[0].encoding.stored(weight, shape[0]);
    if stored.block_values() > 1 && view.transposed && !Encoding::is_requantized(weight) {
        return Err(Problem::Unsupported(format!("tensor {} is quantized across its outputs", name.tensor)));
    }
    if !view.shift[0].is_multiple_of(stored.block_values()) && shape[2] > 1 {
        return Err(Problem::Unsupported(format!("tensor {} has blocks that span its groups of heads", name.tensor)));
    }
    Ok(Some(Place { tensors, view, stored }))
}

/// The description of a model whose weights are encoded so.
pub(crate) fn describe(
    config: Config,
    encodings: impl Iterator<Item = (Weight, Encoding)>,
    recipe: Option<&Recipe>,
) -> Model {
    let (mut tensors, mut notes) = (BTreeMap::new(), BTreeSet::new());
    for (weight, encoding) in encodings {
        let columns = weight.shape(&config)[0];
        let mut info = TensorInfo::new(weight, columns, encoding.stored(weight, columns), recipe);
        // What is held as floats need not be rounded on its way there.
        if info.stored == DataType::Q8_0 && encoding != Encoding::Ggml(info.stored) && info.held.block_values() == 1 {
            info.stored = if info.held == DataType::F16 { DataType::F16 } else { DataType::F32 };
        }
        // Q4_K adds 2% to a model's divergence from its original, but Q5_K 10%, so that must be asked for.
        let is_wanted =
            |&one: &DataType| recipe.map_or(DataType::Q4_K, |recipe| recipe.choose(weight, columns, one)) == one;
        if let Some(compact) = encoding.compact(weight, columns).filter(is_wanted) {
            info = TensorInfo { stored: compact, held: compact };
        }
        notes.extend(encoding.note(weight, info));
        tensors.insert(weight, info);
    }
    Model { config, tensors, notes: notes.into_iter().collect(), libllama: None, headless: false }
}
