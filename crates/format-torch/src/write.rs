//! Writing a state dict as `torch.save` does.

use std::collections::HashMap;

use tensorferry_archive::ZipLayout;
use tensorferry_pickle::Pickler;
use tensorferry_store::{Error, Layout, Result, Tensor, TensorStore};

use crate::dtype;

pub(crate) fn layout(store: &dyn TensorStore, key: Option<&str>) -> Result<Layout> {
    let entries = store.entries()?;
    let (mut storages, mut numbers) = (Vec::new(), HashMap::new());
    let mut pickler = Pickler::new(2);
    pickler.dict_under(key, |dict| {
        entries.iter().try_fold(dict, |dict, (name, tensor)| {
            let storage = *numbers.entry(tensor.identity()).or_insert_with(|| {
                storages.push((name, tensor));
                storages.len() - 1
            });
            pickle_tensor(dict.str(name)?, tensor, storage).map_err(|error| error.in_tensor(name))
        })
    })?;
    drop(numbers);
    let pickle = pickler.finish(store.metadata());

    // There is no `.format_version`, which would let torch work out offsets as if it had written the file.
    let mut zip = ZipLayout::default();
    zip.push_bytes("archive/data.pkl", &pickle.to_bytes()?)?;
    zip.push_bytes("archive/byteorder", b"little")?;
    for (number, (name, tensor)) in storages.into_iter().enumerate() {
        zip.push_tensor(&format!("archive/data/{number}"), b"", name, tensor.clone())?;
    }
    zip.push_bytes("archive/version", b"3\n")?;
    let mut layout = zip.finish();
    pickle.notices().iter().for_each(|notice| layout.push_notice(notice.clone()));
    Ok(layout)
}

fn pickle_tensor<'p>(
    pickler: &'p mut Pickler,
    tensor: &Tensor,
    storage: usize,
) -> Result<&'p mut Pickler> {
    tensor.check_readable()?;
    let dtype = tensor.dtype();
    let (dtype_name, class) = dtype::names(dtype).ok_or_else(|| {
        Error::unsupported(format!("a torch file cannot hold {dtype}")).with_help(
            match dtype.is_quantised() {
                true => "decode it with `--dtype f32`, `f16` or `bf16`",
                false => "leave it out with `--exclude`",
            },
        )
    })?;
    let mut shape = tensor.shape().to_vec();
    shape.last_mut().into_iter().for_each(|last| *last /= dtype.block_len());
    let mut strides = vec![1; shape.len()];
    (1..shape.len()).rev().for_each(|axis| strides[axis - 1] = strides[axis] * shape[axis].max(1));

    let function = if class.is_some() { "_rebuild_tensor_v2" } else { "_rebuild_tensor_v3" };
    pickler.call("torch._utils", function, |args| {
        args.persistent_id(|id| {
            let (module, class, len) = match class {
                Some(class) => ("torch", class, tensor.element_count()),
                None => ("torch.storage", "UntypedStorage", tensor.byte_len()),
            };
            id.str("storage")?.global(module, class);
            Ok(id.str(&storage.to_string())?.str("cpu")?.int(len))
        })?;
        // No gradient is required, and there are no hooks.
        args.int(0).sizes(&shape).sizes(&strides).bool(false).call(
            "collections",
            "OrderedDict",
            |none| Ok(none),
        )?;
        Ok(if class.is_some() { args } else { args.global("torch", dtype_name) })
    })
}
