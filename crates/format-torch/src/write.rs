//! Writing a state dict as `torch.save` does.

use std::collections::HashMap;

use tensorferry_archive::ZipLayout;
use tensorferry_pickle::Pickler;
use tensorferry_store::{Error, Identity, Layout, Result, Tensor, TensorStore};

use crate::dtype;

pub(crate) fn layout(store: &dyn TensorStore, key: Option<&str>) -> Result<Layout> {
    let (mut output, mut pickler) = (Output::new(store), Pickler::new(2));
    pickler.dict_under(key, |dict| output.weights(dict))?;
    output.finish(pickler)
}

/// A file that is being planned: the weights, and the storages that its pickle has named so far.
pub(crate) struct Output<'a> {
    store: &'a dyn TensorStore,
    /// Each with what errors call it.
    storages: Vec<(&'a str, Tensor)>,
    numbers: HashMap<Identity, usize>,
}

impl<'a> Output<'a> {
    pub(crate) fn new(store: &'a dyn TensorStore) -> Self {
        Self { store, storages: Vec::new(), numbers: HashMap::new() }
    }

    /// Writes the names and the tensors in turn.
    pub(crate) fn weights<'p>(&mut self, pickler: &'p mut Pickler) -> Result<&'p mut Pickler> {
        for (name, tensor) in self.store.entries()? {
            self.tensor(pickler.str(name)?, name, &tensor)
                .map_err(|error| error.in_tensor(name))?;
        }
        Ok(pickler)
    }

    /// Writes a reference to the bytes of `tensor`, as `len` elements of a storage of `class`.
    pub(crate) fn storage<'p>(
        &mut self,
        pickler: &'p mut Pickler,
        name: &'a str,
        tensor: &Tensor,
        (module, class): (&str, &str),
        len: u64,
    ) -> Result<&'p mut Pickler> {
        let number = *self.numbers.entry(tensor.identity()).or_insert(self.storages.len());
        if number == self.storages.len() {
            self.storages.push((name, tensor.clone()));
        }
        pickler.persistent_id(|id| {
            id.str("storage")?.global(module, class);
            Ok(id.str(&number.to_string())?.str("cpu")?.int(len))
        })
    }

    pub(crate) fn storage_count(&self) -> usize {
        self.storages.len()
    }

    pub(crate) fn finish(self, pickler: Pickler) -> Result<Layout> {
        drop(self.numbers);
        let pickle = pickler.finish(self.store.metadata());

        // There is no `.format_version`, which would let torch work out offsets as if it had
        // written the file.
        let mut zip = ZipLayout::default();
        zip.push_bytes("archive/data.pkl", &pickle.to_bytes()?)?;
        zip.push_bytes("archive/byteorder", b"little")?;
        for (number, (name, tensor)) in self.storages.into_iter().enumerate() {
            zip.push_tensor(&format!("archive/data/{number}"), b"", name, tensor)?;
        }
        zip.push_bytes("archive/version", b"3\n")?;
        let mut layout = zip.finish();
        pickle.notices().iter().for_each(|notice| layout.push_notice(notice.clone()));
        Ok(layout)
    }

    fn tensor(&mut self, pickler: &mut Pickler, name: &'a str, tensor: &Tensor) -> Result<()> {
        tensor.check_readable()?;
        let dtype = tensor.dtype();
        let (dtype_name, class) = dtype::names(dtype).ok_or_else(|| {
            Error::unsupported(format!("a torch file cannot hold {dtype}")).with_help(
                match dtype.is_quantised() {
                    true => "decode it with `options.dtype = f32`, `f16` or `bf16`",
                    false => "leave it out with `options.filter.exclude`",
                },
            )
        })?;
        let mut shape = tensor.shape().to_vec();
        shape.last_mut().into_iter().for_each(|last| *last /= dtype.block_len());
        let mut strides = vec![1; shape.len()];
        (1..shape.len())
            .rev()
            .for_each(|axis| strides[axis - 1] = strides[axis] * shape[axis].max(1));

        let function = if class.is_some() { "_rebuild_tensor_v2" } else { "_rebuild_tensor_v3" };
        pickler.call("torch._utils", function, |args| {
            let (storage_class, len) = match class {
                Some(class) => (("torch", class), tensor.element_count()),
                None => (("torch.storage", "UntypedStorage"), tensor.byte_len()),
            };
            self.storage(args, name, tensor, storage_class, len)?;
            // No gradient is required, and there are no hooks.
            args.int(0).sizes(&shape).sizes(&strides).bool(false).call(
                "collections",
                "OrderedDict",
                |none| Ok(none),
            )?;
            Ok(if class.is_some() { args } else { args.global("torch", dtype_name) })
        })?;
        Ok(())
    }
}
