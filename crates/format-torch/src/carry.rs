//! What goes from one torch file into another besides the weights.

use std::collections::HashSet;

use tensorferry_archive::Extent;
use tensorferry_pickle::{Node, Pickler, Replacements};
use tensorferry_store::{Checkpoint, Error, Layout, Notice, Plain, Result, TensorStore, text};

use crate::dialect::Torch;
use crate::read::File;
use crate::storages::Storages;
use crate::write::{self, Output};

/// Plans a state dict that has the `_metadata` of `source`'s, by which each layer knows how old
/// its tensors are.
pub(crate) fn with_versions(
    store: &dyn TensorStore,
    key: Option<&str>,
    source: &Checkpoint,
) -> Result<Layout> {
    let Some(versions) = &source.values.module_versions else { return write::layout(store, key) };
    let is_renamed = is_renamed(store, source, versions);
    if is_renamed || !versions.entries().iter().all(is_version) {
        let why = if is_renamed { "goes by the old names" } else { "has more than versions in it" };
        let notice = Notice::note(format!("left out the state dict's `_metadata`, which {why}"));
        let mut layout = write::layout(store, key)?;
        layout.push_notice(notice.with_code("module-versions-left-out"));
        return Ok(layout);
    }
    let (mut output, mut pickler) = (Output::new(store), Pickler::new(2));
    pickler.under(key, |pickler| {
        ordered_dict(pickler)?.set_items(|dict| output.weights(dict))?.set_state(|state| {
            state.dict_under(None, |attributes| {
                ordered_dict(attributes.str("_metadata")?)?
                    .set_items(|dict| entries(dict, versions))
            })
        })
    })?;
    output.finish(pickler)
}

/// Whether a tensor is new, or none is in a layer that `versions` lists.
fn is_renamed(store: &dyn TensorStore, source: &Checkpoint, versions: &Plain) -> bool {
    let listed: HashSet<&str> = versions.entries().iter().filter_map(|it| it.0.as_str()).collect();
    let is_listed = |name: &str| listed.contains(name.rsplit_once('.').unwrap_or_default().0);
    store.names().any(|name| source.get(name).is_none()) || !store.names().any(is_listed)
}

/// Whether an entry is a layer's name with a dict of numbers and flags.
fn is_version((name, settings): &(Plain, Plain)) -> bool {
    let is_setting = |(key, value): &(Plain, Plain)| {
        key.as_str().is_some() && matches!(value, Plain::Int(_) | Plain::Bool(_))
    };
    name.as_str().is_some()
        && matches!(settings, Plain::Dict(settings) if settings.iter().all(is_setting))
}

fn ordered_dict(pickler: &mut Pickler) -> Result<&mut Pickler> {
    pickler.call("collections", "OrderedDict", |none| Ok(none))
}

fn entries<'p>(pickler: &'p mut Pickler, dict: &Plain) -> Result<&'p mut Pickler> {
    for (key, value) in dict.entries() {
        pickler.str(key.as_str().unwrap_or_default())?;
        match value {
            Plain::Int(number) => pickler.wide_int(*number),
            Plain::Bool(flag) => pickler.bool(*flag),
            inner => pickler.dict_under(None, |pickler| entries(pickler, inner))?,
        };
    }
    Ok(pickler)
}

/// Plans a copy of the file of `source` that has other weights, and no optimizer's state.
pub(crate) fn with_values(
    store: &dyn TensorStore,
    key: Option<&str>,
    source: &Checkpoint,
) -> Result<Layout> {
    let Some((file, limits)) = &source.values.file else {
        return Err(Error::invalid("only the values of a single torch file can be kept")
            .with_help("leave out `options.keep_values`"));
    };
    if key.is_some() && key != source.root.as_deref() {
        return Err(Error::invalid("among the kept values, the weights stay under their own key")
            .with_help("leave out `options.wrap` or `options.keep_values`"));
    }
    let blame = |error: Error| error.in_file(file.name());
    let file = File::open(&Extent::whole(file), limits).map_err(blame)?;
    let root = source.root.as_deref().unwrap_or(".");
    let frame = file.pickle.frame(&mut Torch::new(&file.container, limits), root).map_err(blame)?;

    let storages = Storages::new(&file.container, limits);
    let mut copy = Copy { output: Output::new(store), storages, kept_bytes: 0 };
    let mut pickler = Pickler::new(2);
    let named = frame.copy(&mut pickler, &mut copy).map_err(blame)?;
    let mut layout = copy.output.finish(pickler)?;

    if !frame.optimizers.is_empty() {
        let message = format!("left out the optimizer's state: {}", text::list(&frame.optimizers));
        layout.push_notice(Notice::note(message).with_code("optimizer-left-out"));
    }
    if copy.kept_bytes > 0 {
        let size = text::size(copy.kept_bytes);
        let message = format!("the kept values have {size} of tensors, which stay as they are");
        layout.push_notice(Notice::note(message).with_code("tensors-among-values"));
    }
    let unusual = source.callables.iter().filter(|it| !it.ordinary && named.contains(&*it.name));
    let unusual = text::list(unusual.map(|callable| &callable.name));
    if !unusual.is_empty() {
        let message = format!("the kept values name {unusual}, which Python will import and run");
        layout.push_notice(Notice::warning(message).with_code("callables-kept"));
    }
    Ok(layout)
}

struct Copy<'a> {
    output: Output<'a>,
    storages: Storages<'a>,
    kept_bytes: u64,
}

impl<'a> Replacements<'a> for Copy<'a> {
    fn weights(&mut self, pickler: &mut Pickler) -> Result<()> {
        self.output.weights(pickler).map(drop)
    }

    fn persistent(&mut self, node: Node<'a>, pickler: &mut Pickler) -> Result<()> {
        let class = node.persistent_id().and_then(|id| id.item(1)?.as_global()?.rsplit_once('.'));
        let (Some(storage), Some(class)) = (self.storages.storage(node)?, class) else {
            return Err(Error::malformed("a value is stored outside the file"));
        };
        let flat = self.storages.in_byte_order(storage.flat()?)?;
        let count = self.output.storage_count();
        self.output.storage(pickler, "a kept value", &flat, class, flat.element_count())?;
        if self.output.storage_count() > count {
            self.kept_bytes += flat.byte_len();
        }
        Ok(())
    }
}
