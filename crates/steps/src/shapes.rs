//! ComfyUI-GGUF stores some tensors as rows of 256, and their true shapes as metadata.

use tensorferry_store::text::count;
use tensorferry_store::{DType, Error, Model, Notice, Result, TensorStore, Value};

const PREFIX: &str = "comfy.gguf.orig_shape.";

/// The model with the shapes that ComfyUI-GGUF's metadata states. A quantised tensor has to be
/// decoded for that, and is left as it is unless `may_decode`.
pub fn restore_shapes(mut model: Model, may_decode: bool) -> Result<Model> {
    let mut restored = 0;
    for (key, shape) in model.metadata().clone().iter() {
        let Some(name) = key.strip_prefix(PREFIX) else { continue };
        let Some(mut tensor) = model.get(name) else { continue };
        if tensor.dtype().is_quantised() {
            if !may_decode {
                continue;
            }
            tensor = tensor.cast(DType::F32)?;
        }
        let reshaped = match sizes(shape) {
            Some(shape) => tensor.reshape(&shape),
            None => Err(Error::malformed(format!("`{key}` is not a shape"))),
        };
        let reshaped = reshaped.map_err(|error| error.in_tensor(name).in_file(model.path()))?;
        model.tensors.set(name, reshaped);
        model.tensors.metadata_mut().remove(key);
        model.record(name, &[name], "reshape as ComfyUI's metadata says");
        restored += 1;
    }
    if restored > 0 {
        let tensors = count(restored, "tensor");
        let message = format!("gave {tensors} the shape that ComfyUI's metadata states");
        model.notify(Notice::note(message).with_code("shapes-restored"));
    }
    Ok(model)
}

fn sizes(value: &Value) -> Option<Vec<usize>> {
    value.as_array()?.iter().map(|size| size.as_integer()).collect()
}
