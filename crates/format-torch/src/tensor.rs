//! The calls with which torch rebuilds a tensor, as patterns.

use tensorferry_pickle::Node;
use tensorferry_store::{DType, Error, Result, Tensor};

use crate::storages::Storages;
use crate::{dtype, module};

/// torch nests three calls at most: a subclass, of a parameter, of a device's tensor.
const MOST_WRAPPERS: usize = 8;

fn damaged() -> Error {
    Error::malformed("the tensor's description is damaged")
}

fn dtype_in(node: Option<Node<'_>>) -> Option<DType> {
    dtype::from_global(node?.as_global()?)
}

fn unreadable(
    dtype: Option<DType>,
    shape: Option<Node<'_>>,
    reason: impl Into<String>,
) -> Result<Tensor> {
    Tensor::unreadable(
        dtype.unwrap_or(DType::U8),
        &shape.and_then(Node::as_sizes).unwrap_or_default(),
        reason,
    )
}

impl<'a> Storages<'a> {
    /// The tensor that `node` rebuilds, and the state of its attributes.
    pub(crate) fn tensor(
        &mut self,
        node: Node<'a>,
        depth: usize,
    ) -> Result<Option<(Tensor, Option<Node<'a>>)>> {
        if depth > MOST_WRAPPERS {
            return Err(damaged());
        }
        let (Some(mut function), Some(mut args)) = (node.callable(), node.args()) else {
            return Ok(None);
        };
        let mut attributes = None;
        if let ("torch._tensor" | "torch.tensor", "_rebuild_from_type" | "_rebuild_from_type_v2") =
            function.rsplit_once('.').unwrap_or_default()
        {
            attributes = args.item(3);
            function = args.item(0).and_then(Node::as_global).ok_or_else(damaged)?;
            args = args.item(2).ok_or_else(damaged)?;
        }
        let tensor = match function.rsplit_once('.').unwrap_or_default() {
            ("torch._utils", "_rebuild_parameter" | "_rebuild_parameter_with_state") => {
                let (tensor, inner) = self.inner(args.item(0), depth)?;
                return Ok(Some((tensor, args.item(3).or(attributes).or(inner))));
            }
            ("torch._utils", name) if name.starts_with("_rebuild_") => {
                self.rebuild(name, args, depth)?
            }
            // Before torch 0.4.1, these classes were pickled like any other.
            ("torch.nn.parameter", "Parameter") | ("torch.autograd.variable", "Variable") => {
                self.inner(node.state().and_then(|state| state.item(0)).or(args.item(0)), depth)?.0
            }
            ("torch" | "torch.cuda", class) if class.ends_with("Tensor") => match node.state() {
                Some(state) => self.strided(state, None, None)?,
                None => unreadable(
                    None,
                    None,
                    format!("it is a {function} that was saved without a storage"),
                )?,
            },
            ("torch.nn.parameter", "UninitializedParameter" | "UninitializedBuffer") => unreadable(
                None,
                None,
                "it belongs to a lazy module that was never run, so it has no values",
            )?,
            _ if module::is_packed_weights(node) => {
                attributes = node.state();
                unreadable(
                    None,
                    None,
                    "it is the packed weights of a quantised layer; save the model unquantised",
                )?
            }
            _ if attributes.is_some() => {
                unreadable(None, None, format!("only `{function}` can rebuild it"))?
            }
            _ => return Ok(None),
        };
        Ok(Some((tensor, attributes)))
    }

    /// The tensor inside a wrapper, and the state of its attributes.
    pub(crate) fn inner(
        &mut self,
        node: Option<Node<'a>>,
        depth: usize,
    ) -> Result<(Tensor, Option<Node<'a>>)> {
        let node = node.ok_or_else(damaged)?;
        match (self.tensor(node, depth + 1)?, node.as_array()?) {
            (Some(found), _) => Ok(found),
            (None, Some(array)) => Ok((array, None)),
            (None, None) => {
                let function = node.callable().ok_or_else(damaged)?;
                Ok((
                    unreadable(None, None, format!("only `{function}` can rebuild it"))?,
                    Some(node),
                ))
            }
        }
    }

    /// A function of `torch._utils`.
    fn rebuild(&mut self, function: &str, args: Node<'a>, depth: usize) -> Result<Tensor> {
        match function {
            "_rebuild_tensor" | "_rebuild_tensor_v2" => self.strided(args, None, args.item(6)),
            "_rebuild_tensor_v3" => match dtype_in(args.item(6)) {
                Some(dtype) => self.strided(args, Some(dtype), args.item(7)),
                None => {
                    let name = args.item(6).and_then(Node::as_global).ok_or_else(damaged)?;
                    unreadable(None, args.item(2), format!("its dtype, {name}, is not supported"))
                }
            },
            "_rebuild_device_tensor_from_cpu_tensor"
            | "_rebuild_device_tensor_from_numpy"
            | "_rebuild_xla_tensor" => {
                self.inner(args.item(0), depth)?.0.cast(dtype_in(args.item(1)).ok_or_else(damaged)?)
            }
            "_rebuild_meta_tensor_no_storage" => {
                let reason =
                    "it was on the meta device when it was saved, so the file has no values for it";
                unreadable(dtype_in(args.item(0)), args.item(1), reason)
            }
            "_rebuild_qtensor" => {
                let storage = self.storage(args.item(0).ok_or_else(damaged)?)?;
                let reason =
                    "it is quantised in torch's own way; call `dequantize()` on it before saving";
                unreadable(storage.map(|storage| storage.dtype), args.item(2), reason)
            }
            "_rebuild_sparse_tensor" | "_rebuild_sparse_csr_tensor" => {
                // The values come just before the shape, whichever indices come before them.
                let parts = args.item(1).ok_or_else(damaged)?;
                let shape = (2..4)
                    .find(|&at| parts.item(at).and_then(Node::as_sizes).is_some())
                    .ok_or_else(damaged)?;
                let dtype = self.inner(parts.item(shape - 1), depth)?.0.dtype();
                unreadable(
                    Some(dtype),
                    parts.item(shape),
                    "it is sparse; call `to_dense()` on it before saving",
                )
            }
            "_rebuild_nested_tensor" => {
                let dtype = self.inner(args.item(0), depth)?.0.dtype();
                unreadable(Some(dtype), None, "it is a nested tensor, which has no single shape")
            }
            "_rebuild_wrapper_subclass" => {
                let class = args.item(0).and_then(Node::as_global).ok_or_else(damaged)?;
                let reason =
                    format!("it is a `{class}`, whose values only that class can work out");
                unreadable(dtype_in(args.item(1)), args.item(2), reason)
            }
            _ => unreadable(None, None, format!("only `torch._utils.{function}` can rebuild it")),
        }
    }

    /// `args` begins with the storage, the offset, the shape and the strides.
    fn strided(
        &mut self,
        args: Node<'a>,
        dtype: Option<DType>,
        flags: Option<Node<'a>>,
    ) -> Result<Tensor> {
        let parts = || {
            Some((
                args.item(0)?,
                args.item(1)?.as_int()?,
                args.item(2)?.as_sizes()?,
                args.item(3)?.as_sizes()?,
            ))
        };
        let (storage, offset, shape, strides) = parts().ok_or_else(damaged)?;
        let storage = self.storage(storage)?.ok_or_else(damaged)?;
        let mut tensor = self.in_byte_order(storage.view(
            dtype.unwrap_or(storage.dtype),
            offset,
            shape,
            strides,
        )?)?;
        let is_set = |flag| {
            flags.and_then(|flags| flags.get(flag)).is_some_and(|on| on.as_bool() != Some(false))
        };
        if is_set("conj") {
            tensor = conjugate(tensor)?;
        }
        if is_set("neg") { negate(&tensor) } else { Ok(tensor) }
    }
}

fn conjugate(tensor: Tensor) -> Result<Tensor> {
    match tensor.dtype() {
        DType::C32 => tensor.map_bytes(flip_signs::<4>),
        DType::C64 => tensor.map_bytes(flip_signs::<8>),
        DType::C128 => tensor.map_bytes(flip_signs::<16>),
        _ => Ok(tensor),
    }
}

fn negate(tensor: &Tensor) -> Result<Tensor> {
    use DType::*;
    tensor.map_bytes(match tensor.dtype() {
        F16 | BF16 | C32 => flip_signs::<2>,
        F32 | C64 => flip_signs::<4>,
        F64 | C128 => flip_signs::<8>,
        I8 | U8 => negate_integers::<1>,
        I16 => negate_integers::<2>,
        I32 => negate_integers::<4>,
        I64 => negate_integers::<8>,
        dtype => {
            return Tensor::unreadable(
                dtype,
                tensor.shape(),
                format!("it is a negated view of {dtype}"),
            );
        }
    })
}

/// Flips the top bit of each `WIDTH` bytes: a float's sign, or that of a complex number's imaginary part.
fn flip_signs<const WIDTH: usize>(bytes: &mut [u8]) {
    bytes.as_chunks_mut::<WIDTH>().0.iter_mut().for_each(|number| number[WIDTH - 1] ^= 0x80);
}

fn negate_integers<const WIDTH: usize>(bytes: &mut [u8]) {
    for number in bytes.as_chunks_mut::<WIDTH>().0 {
        let mut wide = [0; 8];
        wide[..WIDTH].copy_from_slice(number);
        number.copy_from_slice(&u64::from_le_bytes(wide).wrapping_neg().to_le_bytes()[..WIDTH]);
    }
}
