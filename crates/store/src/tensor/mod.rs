//! The lazy tensor: a cheap handle on a small graph of views over byte sources.
//!
//! The leaves are strided bytes in a [`Source`]. Above them are nodes that only move elements
//! (slice, permute, reshape, concat, bitcast), and one that computes. A view of a leaf is folded
//! into its strides, so most graphs are a single node. Reading a region walks down the graph, and
//! each node asks its inputs for the regions that it needs.
//!
//! Inside this module, extents count *units*: elements of a plain dtype, or blocks of a quantised
//! one along the last axis. So the nodes that move elements need not know that blocks exist.

mod arithmetic;
mod computed;
mod gather;
mod identity;
mod read;
mod regions;
mod reshape;
mod sources;
mod stored;
mod tiles;
mod views;

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

pub use computed::{Operation, Tile};
pub use identity::Identity;
pub use regions::Region;
pub(crate) use regions::{runs, volume, whole};
pub(crate) use sources::Check;
pub use sources::{Reads, confirm_reads};

use self::computed::Computed;
use self::stored::Stored;
use crate::{DType, Element, Error, ErrorKind, MemorySource, Result, Scalar, Source};

/// More axes than any framework allows.
const MAX_RANK: usize = 64;

/// A lazy N-dimensional array. Cloning it and taking views of it read nothing.
#[derive(Clone)]
pub struct Tensor(Arc<Inner>);

struct Inner {
    dtype: DType,
    shape: Box<[usize]>,
    node: Node,
}

enum Node {
    Stored(Stored),
    Slice { input: Tensor, axis: usize, start: usize },
    Permute { input: Tensor, axes: Box<[usize]> },
    Reshape { input: Tensor },
    Concat { parts: Box<[Tensor]>, axis: usize, index: Box<PartIndex> },
    Bitcast { input: Tensor },
    Computed(Computed),
    Unreadable(Box<str>),
}

/// What every tile of a concatenation asks. Going through the parts each time would be quadratic
/// in a stack of experts.
struct PartIndex {
    /// Where each part ends, in units.
    ends: Box<[usize]>,
    contiguous_axis: Option<usize>,
}

impl Tensor {
    /// A tensor that owns `values`, in row-major order.
    pub fn from_vec<T: Scalar>(values: Vec<T>, shape: &[usize]) -> Result<Self> {
        struct Owned<T>(Vec<T>);
        impl<T: Element> AsRef<[u8]> for Owned<T> {
            fn as_ref(&self) -> &[u8] {
                bytemuck::cast_slice(&self.0)
            }
        }

        let mut stored = T::store(values);
        crate::element::swap_if_big_endian(&mut stored);
        Self::from_bytes(Owned(stored), T::STORED_AS, shape)
    }

    /// A tensor that owns its little-endian, row-major `bytes`.
    pub fn from_bytes(
        bytes: impl AsRef<[u8]> + Send + Sync + 'static,
        dtype: DType,
        shape: &[usize],
    ) -> Result<Self> {
        let (given, needed) = (bytes.as_ref().len() as u64, checked_byte_len(dtype, shape)?);
        if given != needed {
            return Err(Error::invalid(format!(
                "{dtype} {shape:?} takes {needed} bytes, but {given} were given"
            )));
        }
        Self::from_source(Arc::new(MemorySource::new("memory", bytes)), 0, dtype, shape)
    }

    /// A tensor whose row-major bytes start at `offset` in `source`. They must be inside it.
    pub fn from_source(
        source: Arc<dyn Source>,
        offset: u64,
        dtype: DType,
        shape: &[usize],
    ) -> Result<Self> {
        checked_byte_len(dtype, shape)?;
        let strides = regions::row_major(&units(dtype, shape), 1);
        Self::from_strided(source, offset, dtype, shape, &strides)
    }

    /// Like [`from_source`](Self::from_source), with a stride for each axis, counted in elements (in blocks
    /// for a quantised dtype). A stride may be 0.
    pub fn from_strided(
        source: Arc<dyn Source>,
        offset: u64,
        dtype: DType,
        shape: &[usize],
        strides: &[usize],
    ) -> Result<Self> {
        checked_byte_len(dtype, shape)?;
        let stored =
            Stored::new(source, offset, &units(dtype, shape), strides, dtype.block_bytes())?;
        Self::new(dtype, shape, Node::Stored(stored))
    }

    /// A tensor whose every element is `value`. It takes no memory.
    pub fn full<T: Element>(value: T, shape: &[usize]) -> Result<Self> {
        let bytes = bytemuck::bytes_of(&value.little_endian()).to_vec();
        Self::repeated(bytes, T::DTYPE, shape)
    }

    /// A tensor of zero bytes in any dtype. It takes no memory.
    pub fn zeros(dtype: DType, shape: &[usize]) -> Result<Self> {
        Self::repeated(vec![0; dtype.block_bytes()], dtype, shape)
    }

    fn repeated(unit: Vec<u8>, dtype: DType, shape: &[usize]) -> Result<Self> {
        Self::from_strided(
            Arc::new(MemorySource::new("constant", unit)),
            0,
            dtype,
            shape,
            &vec![0; shape.len()],
        )
    }

    /// A tensor that a file lists but whose values cannot be had, such as a sparse or meta tensor. It can be
    /// inspected and left out; reading it or laying it out fails with `reason`.
    pub fn unreadable(dtype: DType, shape: &[usize], reason: impl Into<String>) -> Result<Self> {
        Self::new(dtype, shape, Node::Unreadable(reason.into().into()))
    }

    fn new(dtype: DType, shape: &[usize], node: Node) -> Result<Self> {
        checked_byte_len(dtype, shape)?;
        Ok(Self(Arc::new(Inner { dtype, shape: shape.into(), node })))
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.0.dtype
    }

    /// The extent of each axis, outermost first.
    pub fn shape(&self) -> &[usize] {
        &self.0.shape
    }

    /// The number of elements.
    pub fn element_count(&self) -> u64 {
        self.shape().iter().product::<usize>() as u64
    }

    /// The size of the row-major bytes.
    pub fn byte_len(&self) -> u64 {
        self.element_count() / self.dtype().block_len() as u64 * self.dtype().block_bytes() as u64
    }

    /// Fails if the tensor is [`unreadable`](Self::unreadable), or a view of one that is. Does no I/O.
    pub fn check_readable(&self) -> Result<()> {
        match &self.0.node {
            Node::Unreadable(reason) => Err(Error::unsupported(&**reason)
                .with_help("leave the tensor out with `options.filter.exclude`")),
            _ => self.inputs().iter().try_for_each(Self::check_readable),
        }
    }

    fn inputs(&self) -> &[Self] {
        match &self.0.node {
            Node::Stored(_) | Node::Unreadable(_) => &[],
            Node::Concat { parts, .. } => parts,
            Node::Slice { input, .. }
            | Node::Permute { input, .. }
            | Node::Reshape { input }
            | Node::Bitcast { input } => std::slice::from_ref(input),
            Node::Computed(computed) => &computed.inputs,
        }
    }

    pub(crate) fn units(&self) -> Vec<usize> {
        units(self.dtype(), self.shape())
    }

    /// The elements in one unit along `axis`.
    fn unit_len(&self, axis: usize) -> usize {
        if axis + 1 == self.shape().len() { self.dtype().block_len() } else { 1 }
    }

    /// A region of whole units, counted in those instead of in elements.
    fn in_units(&self, region: &[Range<usize>]) -> Region {
        let (mut region, block) = (region.to_vec(), self.dtype().block_len());
        if let Some(last) = region.last_mut() {
            *last = last.start / block..last.end / block;
        }
        region
    }

    /// The inverse of [`in_units`](Self::in_units).
    pub(crate) fn in_elements(&self, region: &[Range<usize>]) -> Region {
        let (mut region, block) = (region.to_vec(), self.dtype().block_len());
        if let Some(last) = region.last_mut() {
            *last = last.start * block..last.end * block;
        }
        region
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tensor({} {:?})", self.dtype(), self.shape())
    }
}

fn units(dtype: DType, shape: &[usize]) -> Vec<usize> {
    let mut units = shape.to_vec();
    if let Some(last) = units.last_mut() {
        *last /= dtype.block_len();
    }
    units
}

/// Validates a shape once, so that no later product of its extents can overflow.
fn checked_byte_len(dtype: DType, shape: &[usize]) -> Result<u64> {
    if shape.len() > MAX_RANK {
        return Err(Error::unsupported(format!(
            "{} axes are more than the {MAX_RANK} allowed",
            shape.len()
        )));
    }
    if !shape.last().unwrap_or(&1).is_multiple_of(dtype.block_len()) {
        let block = dtype.block_len();
        return Err(Error::invalid(format!(
            "the rows of {shape:?} are not whole {dtype} blocks of {block}"
        )));
    }
    let bound = shape
        .iter()
        .try_fold(dtype.block_bytes(), |bytes, &extent| bytes.checked_mul(extent.max(1)));
    if bound.is_none_or(|bytes| bytes > isize::MAX as usize) {
        return Err(Error::malformed(format!("the shape {shape:?} is too large to address")));
    }
    Ok((shape.iter().product::<usize>() / dtype.block_len() * dtype.block_bytes()) as u64)
}

/// A zeroed vector, or an error where `vec!` would abort.
pub(crate) fn zeroed<T: Element>(len: u64) -> Result<Vec<T>> {
    let mut values = Vec::new();
    match usize::try_from(len) {
        Ok(len) if values.try_reserve_exact(len).is_ok() => values.resize(len, T::zeroed()),
        _ => {
            return Err(Error::new(
                ErrorKind::Io,
                format!("there is not enough memory for {len} {} values", T::DTYPE),
            ));
        }
    }
    Ok(values)
}
