//! Buffers that each thread reuses, so that streaming neither allocates nor faults pages in.

use std::cell::RefCell;
use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut, Range};

use crate::Element;

/// Larger buffers go back to the allocator.
const KEPT_BYTES: usize = 16 << 20;
/// A buffer starts on one, so that each short store of a transpose touches one line and not two.
const CACHE_LINE: usize = 64;

thread_local! {
    static SPARE: RefCell<Vec<Vec<u8>>> = const { RefCell::new(Vec::new()) };
}

pub(crate) struct Scratch {
    bytes: Vec<u8>,
    used: Range<usize>,
}

/// A buffer of `len` bytes with arbitrary content.
pub(crate) fn take(len: usize) -> Scratch {
    let mut bytes = SPARE.with_borrow_mut(Vec::pop).unwrap_or_default();
    if bytes.len() < len + CACHE_LINE {
        drop(bytes);
        bytes = vec![0; len + CACHE_LINE];
    }
    let start = bytes.as_ptr().addr().wrapping_neg() % CACHE_LINE;
    Scratch { bytes, used: start..start + len }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        if self.bytes.len() <= KEPT_BYTES + CACHE_LINE {
            // This fails only while the thread is ending, when the buffer is of no more use.
            let _ =
                SPARE.try_with(|spare| spare.borrow_mut().push(std::mem::take(&mut self.bytes)));
        }
    }
}

impl Deref for Scratch {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes[self.used.clone()]
    }
}

impl DerefMut for Scratch {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.bytes[self.used.clone()]
    }
}

/// Values in memory that goes back to its thread's spares when it is dropped.
pub struct Buffer<T>(Scratch, PhantomData<T>);

impl<T: Element> Buffer<T> {
    /// `len` arbitrary values.
    pub fn new(len: usize) -> Self {
        Self(take(len * size_of::<T>()), PhantomData)
    }
}

impl<T: Element> Deref for Buffer<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        bytemuck::cast_slice(&self.0)
    }
}

impl<T: Element> DerefMut for Buffer<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(&mut self.0)
    }
}

impl<T> fmt::Debug for Buffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} bytes)", self.0.len())
    }
}
