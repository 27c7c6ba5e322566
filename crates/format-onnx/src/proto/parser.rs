//! The state of the walk, and the limits on it.

use std::ops::Range;
use std::sync::Arc;

use tensorferry_store::{Limit, Limits};

use super::field::pair;
use super::wire::{Encoding, Field, Reader, damaged};
use super::{Graph, Model, Origin, Stored, TensorProto};
use crate::{Result, Source};

/// What a field counts against [`Limit::HeaderBytes`] even if nothing of it is kept, which bounds the time.
const FIELD_COST: u64 = 8;

pub(super) struct Parser<'a> {
    pub(super) source: &'a Arc<dyn Source>,
    pub(super) limits: &'a Limits,
    pub(super) reader: Reader,
    pub(super) model: Model,
    header_bytes: u64,
}

impl<'a> Parser<'a> {
    pub(super) fn new(source: &'a Arc<dyn Source>, limits: &'a Limits) -> Self {
        let reader = Reader::new(source.clone(), 0);
        Self { source, limits, reader, model: Model::default(), header_bytes: 0 }
    }

    /// Counts `bytes` against the limit on a header's size.
    pub(super) fn charge(&mut self, bytes: u64) -> Result<()> {
        self.header_bytes = self.header_bytes.saturating_add(bytes);
        self.limits.check(Limit::HeaderBytes, self.header_bytes)
    }

    pub(super) fn charge_for<T>(&mut self) -> Result<()> {
        self.charge(size_of::<T>() as u64)
    }

    /// Takes the first field off `rest`, which is what remains of a message.
    pub(super) fn next_field(&mut self, rest: &mut Range<u64>) -> Result<Option<Field>> {
        self.charge(FIELD_COST)?;
        self.reader.next_field(rest)
    }

    /// Like [`next_field`](Self::next_field), for a message whose data may have a field for each
    /// element. `data` gives those fields' encodings. They are no part of the header, and cost nothing.
    pub(super) fn next_field_or_data(
        &mut self,
        rest: &mut Range<u64>,
        data: fn(u64) -> Option<Encoding>,
    ) -> Result<Option<(Field, Option<Encoding>)>> {
        let Some(field) = self.reader.next_field(rest)? else { return Ok(None) };
        let encoding = data(field.number);
        if encoding.is_none() {
            self.charge(FIELD_COST)?;
        }
        Ok(Some((field, encoding)))
    }

    pub(super) fn load(&mut self, field: &Field) -> Result<Vec<u8>> {
        let range = field.bytes()?;
        self.charge(range.end - range.start + size_of::<Vec<u8>>() as u64)?;
        self.reader.load(range)
    }

    pub(super) fn string(&mut self, field: &Field) -> Result<String> {
        String::from_utf8(self.load(field)?)
            .map_err(|_| damaged(field.span.start, "a name is not UTF-8"))
    }

    /// A key, and its value's field, which is left unread.
    pub(super) fn pair(&mut self, field: &Field) -> Result<(String, Option<Field>)> {
        let (mut rest, mut key, mut value) = (field.bytes()?, String::new(), None);
        while let Some(field) = self.next_field(&mut rest)? {
            match field.number {
                pair::KEY => key = self.string(&field)?,
                pair::VALUE => value = Some(field),
                _ => {}
            }
        }
        Ok((key, value))
    }

    /// Returns the new graph's index.
    pub(super) fn add_graph(&mut self, parent: Option<usize>, label: &str) -> Result<usize> {
        self.charge_for::<Graph>()?;
        self.model.graphs.push(Graph { parent, label: label.to_owned() });
        Ok(self.model.graphs.len() - 1)
    }

    pub(super) fn add_tensor(
        &mut self,
        graph: usize,
        origin: Origin,
        tensor: TensorProto,
    ) -> Result<()> {
        self.limits.check(Limit::Tensors, self.model.tensors.len() as u64 + 1)?;
        self.model.tensors.push(Stored { graph, origin, tensor });
        Ok(())
    }
}
