//! The messages that describe a tensor.

use std::ops::Range;

use super::field::{sparse, tensor};
use super::parser::Parser;
use super::repeated::Repeated;
use super::wire::{Encoding, Field, Payload, damaged};
use super::{Data, External, TensorProto};
use crate::{Error, Result};

/// The `data_location` of a tensor whose data is in another file.
const EXTERNAL: u64 = 1;

impl Parser<'_> {
    pub(super) fn tensor(&mut self, mut rest: Range<u64>) -> Result<TensorProto> {
        self.charge_for::<TensorProto>()?;
        let mut found = TensorProto::default();
        let (mut raw, mut typed, mut external) = (None, Vec::new(), External::default());
        let (mut is_external, mut is_segment) = (false, false);
        while let Some((field, encoding)) = self.next_field_or_data(&mut rest, data_encoding)? {
            if let Some(encoding) = encoding {
                Repeated::record(&mut typed, &field, encoding)?;
            }
            match field.number {
                tensor::DIMS => self.dims(&field, &mut found.dims)?,
                tensor::DATA_TYPE => found.data_type = field.varint()?,
                tensor::SEGMENT => is_segment = true,
                tensor::NAME => found.name = self.string(&field)?,
                tensor::RAW_DATA => raw = Some(field.bytes()?),
                tensor::EXTERNAL_DATA => self
                    .external_entry(&field, &mut external)
                    .map_err(|error| error.in_tensor(&found.name))?,
                tensor::DATA_LOCATION => is_external = field.varint()? == EXTERNAL,
                _ => {}
            }
        }
        // Some writers give every field, with nothing in those that they do not use.
        typed.retain(|list| !list.may_hold(0));
        found.data = if is_segment {
            Data::Unreadable("it is one segment of a larger tensor")
        } else if is_external {
            Data::External(external)
        } else if let Some(raw) = raw.filter(|raw| !raw.is_empty()) {
            Data::Raw(raw)
        } else if typed.len() > 1 {
            let error = Error::malformed("it has data of several types");
            return Err(error.in_tensor(&found.name));
        } else if let Some(list) = typed.pop() {
            Data::Typed(list)
        } else {
            Data::Absent
        };
        Ok(found)
    }

    /// Its values give the name and the type.
    pub(super) fn sparse_tensor(&mut self, mut rest: Range<u64>) -> Result<TensorProto> {
        self.charge_for::<TensorProto>()?;
        let (mut values, mut dims) = (TensorProto::default(), Vec::new());
        while let Some(field) = self.next_field(&mut rest)? {
            match field.number {
                sparse::VALUES => values = self.tensor(field.bytes()?)?,
                sparse::DIMS => self.dims(&field, &mut dims)?,
                _ => {}
            }
        }
        Ok(TensorProto { dims, data: Data::Unreadable("it is a sparse tensor"), ..values })
    }

    fn dims(&mut self, field: &Field, dims: &mut Vec<usize>) -> Result<()> {
        let extent = |bits: u64| {
            usize::try_from(bits as i64)
                .map_err(|_| damaged(field.span.start, "an axis is negative, or too long"))
        };
        let Payload::Bytes(run) = &field.payload else {
            dims.push(extent(field.varint()?)?);
            return Ok(());
        };
        let mut run = run.clone();
        while !run.is_empty() {
            self.charge_for::<usize>()?;
            dims.push(extent(self.reader.next_number(&mut run, Encoding::Varint)?)?);
        }
        Ok(())
    }

    fn external_entry(&mut self, field: &Field, external: &mut External) -> Result<()> {
        let (key, Some(value)) = self.pair(field)? else { return Ok(()) };
        let value = self.string(&value)?;
        let number = || {
            value.trim().parse::<u64>().map_err(|_| {
                Error::malformed(format!("the {key} of its external data is not a count of bytes"))
            })
        };
        match key.as_str() {
            "offset" => external.offset = number()?,
            // The onnx package takes a length of 0 for none.
            "length" => external.length = Some(number()?).filter(|&length| length > 0),
            "location" => external.location = value,
            _ => {}
        }
        Ok(())
    }
}

fn data_encoding(field: u64) -> Option<Encoding> {
    match field {
        tensor::FLOAT_DATA => Some(Encoding::Fixed32),
        tensor::DOUBLE_DATA => Some(Encoding::Fixed64),
        tensor::INT32_DATA | tensor::INT64_DATA | tensor::UINT64_DATA => Some(Encoding::Varint),
        _ => None,
    }
}
