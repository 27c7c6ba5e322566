//! Repeated fields of numbers, such as `float_data`.
//!
//! A writer may pack all the numbers into one field, give each a field of its own, or mix the two,
//! with other fields in between. So opening only notes where they lie, and they are decoded later.

use std::ops::Range;
use std::sync::Arc;

use super::wire::{Encoding, Field, Payload, Reader};
use crate::{Result, Source};

/// Where the numbers of one repeated field are.
#[derive(Clone)]
pub(crate) struct Repeated {
    pub(crate) number: u64,
    pub(crate) encoding: Encoding,
    /// From the first of its fields to the last.
    pub(crate) span: Range<u64>,
    /// The packed numbers, if one field has them all.
    pub(crate) only_run: Option<Range<u64>>,
    /// The numbers that have a field each.
    unpacked: u64,
    packed_bytes: u64,
}

impl Repeated {
    /// Adds `field` to the entry of its number in `lists`.
    pub(crate) fn record(lists: &mut Vec<Self>, field: &Field, encoding: Encoding) -> Result<()> {
        let (only_run, unpacked, packed_bytes) = match &field.payload {
            Payload::Bytes(run) => (Some(run.clone()), 0, run.end - run.start),
            _ => {
                field.scalar(encoding)?;
                (None, 1, 0)
            }
        };
        if let Some(list) = lists.iter_mut().find(|list| list.number == field.number) {
            list.span.end = field.span.end;
            list.only_run = None;
            list.unpacked += unpacked;
            list.packed_bytes += packed_bytes;
        } else {
            let (number, span) = (field.number, field.span.clone());
            lists.reserve_exact(1);
            lists.push(Self { number, encoding, span, only_run, unpacked, packed_bytes });
        }
        Ok(())
    }

    /// Whether there is room for just `count` numbers. Only decoding tells how many varints a run has.
    pub(crate) fn may_hold(&self, count: u64) -> bool {
        let (shortest, longest) = match self.encoding {
            Encoding::Varint => (1, 10),
            Encoding::Fixed32 => (4, 4),
            Encoding::Fixed64 => (8, 8),
        };
        let Some(packed) = count.checked_sub(self.unpacked) else { return false };
        (self.packed_bytes.div_ceil(longest)..=self.packed_bytes / shortest).contains(&packed)
    }

    /// How many numbers there are. Packed varints are read to find out.
    pub(crate) fn count(&self, source: &Arc<dyn Source>) -> Result<u64> {
        match self.encoding {
            Encoding::Fixed32 => Ok(self.unpacked + self.packed_bytes / 4),
            Encoding::Fixed64 => Ok(self.unpacked + self.packed_bytes / 8),
            Encoding::Varint if self.packed_bytes == 0 => Ok(self.unpacked),
            Encoding::Varint => {
                let (mut numbers, mut count) = (self.numbers(source.clone()), 0);
                while numbers.next()?.is_some() {
                    count += 1;
                }
                Ok(count)
            }
        }
    }

    pub(crate) fn numbers(&self, source: Arc<dyn Source>) -> Numbers {
        Numbers {
            reader: Reader::new(source, self.span.start),
            number: self.number,
            encoding: self.encoding,
            fields: self.span.clone(),
            run: 0..0,
        }
    }
}

/// A cursor over the numbers of a [`Repeated`].
pub(crate) struct Numbers {
    reader: Reader,
    number: u64,
    encoding: Encoding,
    /// The fields that are still to come.
    fields: Range<u64>,
    /// What remains of the packed field that is being read.
    run: Range<u64>,
}

impl Numbers {
    /// The bits of the next number.
    pub(crate) fn next(&mut self) -> Result<Option<u64>> {
        while self.run.is_empty() {
            let Some(field) = self.reader.next_field(&mut self.fields)? else { return Ok(None) };
            if field.number != self.number {
                continue;
            }
            match field.payload {
                Payload::Bytes(run) => self.run = run,
                _ => return field.scalar(self.encoding).map(Some),
            }
        }
        self.reader.next_number(&mut self.run, self.encoding).map(Some)
    }
}
