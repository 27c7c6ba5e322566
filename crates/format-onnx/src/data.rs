//! From a tensor's description to a lazy [`Tensor`].
//!
//! Raw data, external data and packed floats already lie in the file as a tensor's bytes. Varints and
//! unpacked floats do not, and are decoded as a stream when the tensor is first read.

use std::io::{self, Read};
use std::sync::Arc;

use tensorferry_store::StreamSource;

use crate::external::ExternalFiles;
use crate::proto::repeated::{Numbers, Repeated};
use crate::proto::wire::Encoding;
use crate::proto::{Data, TensorProto};
use crate::{DType, Error, Result, Source, Tensor};

pub(crate) fn tensor(
    proto: &TensorProto,
    source: &Arc<dyn Source>,
    files: &ExternalFiles,
) -> Result<Tensor> {
    let shape = &proto.dims[..];
    let dtype = match dtype(proto) {
        Ok(dtype) => dtype,
        Err(reason) => return Tensor::unreadable(DType::U8, shape, reason),
    };
    let needed = Tensor::zeros(dtype, shape)?.byte_len();
    let check_len = |len: u64| {
        if len == needed {
            return Ok(());
        }
        Err(Error::malformed(format!("{dtype} {shape:?} takes {needed} bytes, but it has {len}")))
    };
    match &proto.data {
        Data::Unreadable(reason) => Tensor::unreadable(dtype, shape, *reason),
        Data::Absent => {
            check_len(0)?;
            Tensor::zeros(dtype, shape)
        }
        Data::Raw(range) => {
            check_len(range.end - range.start)?;
            Tensor::from_source(source.clone(), range.start, dtype, shape)
        }
        Data::External(external) => {
            check_len(external.length.unwrap_or(needed))?;
            Tensor::from_source(files.get(external)?, external.offset, dtype, shape)
        }
        Data::Typed(list) => typed(proto, list, dtype, needed, source),
    }
}

/// The dtype, or why the tensor has none of ours.
fn dtype(proto: &TensorProto) -> Result<DType, String> {
    let unsupported = |name: &str| Err(format!("the ONNX type {name} is not supported"));
    let dtype = match proto.data_type {
        1 => DType::F32,
        2 => DType::U8,
        3 => DType::I8,
        4 => DType::U16,
        5 => DType::I16,
        6 => DType::I32,
        7 => DType::I64,
        8 => return Err("it holds strings".to_owned()),
        9 => DType::Bool,
        10 => DType::F16,
        11 => DType::F64,
        12 => DType::U32,
        13 => DType::U64,
        14 => DType::C64,
        15 => DType::C128,
        16 => DType::BF16,
        17 => DType::F8E4M3,
        18 => DType::F8E4M3Fnuz,
        19 => DType::F8E5M2,
        20 => DType::F8E5M2Fnuz,
        21 => return unsupported("uint4"),
        22 => return unsupported("int4"),
        23 => DType::F4,
        24 => DType::F8E8M0,
        25 => return unsupported("uint2"),
        26 => return unsupported("int2"),
        27 => DType::F6E2M3,
        28 => DType::F6E3M2,
        number => return unsupported(&number.to_string()),
    };
    // ONNX packs small floats across the ends of rows, and we do not.
    if !proto.dims.last().unwrap_or(&1).is_multiple_of(dtype.block_len()) {
        return Err(format!("its rows of {dtype} do not fill whole bytes"));
    }
    Ok(dtype)
}

fn typed(
    proto: &TensorProto,
    list: &Repeated,
    dtype: DType,
    byte_len: u64,
    source: &Arc<dyn Source>,
) -> Result<Tensor> {
    let shape = &proto.dims[..];
    if matches!(dtype, DType::F6E2M3 | DType::F6E3M2) {
        return Tensor::unreadable(dtype, shape, format!("{dtype} is read only from `raw_data`"));
    }
    // A complex element is two numbers, and two 4-bit elements are one.
    let part = dtype.complex_part().unwrap_or(dtype);
    let encoding = match part {
        DType::F32 => Encoding::Fixed32,
        DType::F64 => Encoding::Fixed64,
        _ => Encoding::Varint,
    };
    if list.encoding != encoding {
        return Err(Error::malformed(format!("its data is in a field that is not for {dtype}")));
    }
    let count = byte_len / part.block_bytes() as u64;
    if !list.may_hold(count) {
        return Err(wrong_count(count));
    }
    if let Some(run) = list.only_run.as_ref().filter(|_| encoding != Encoding::Varint) {
        return Tensor::from_source(source.clone(), run.start, dtype, shape);
    }

    let (file, name, owned_list) = (source.clone(), proto.name.clone(), list.clone());
    let stream = StreamSource::new(source.name(), byte_len, move || {
        file.will_read(owned_list.span.clone());
        let numbers = owned_list.numbers(file.clone());
        let (name, decoded) = (name.clone(), io::Cursor::default());
        Ok(Box::new(Decoder { name, numbers, dtype: part, count, done: 0, decoded }))
    });
    let stream = stream.packed_in(source.clone(), list.span.clone());
    Tensor::from_source(Arc::new(stream), 0, dtype, shape)
}

fn wrong_count(count: u64) -> Error {
    Error::malformed(format!("its shape takes {count} values, and it has more or fewer"))
}

/// The little-endian bytes of a typed field's numbers.
struct Decoder {
    name: String,
    numbers: Numbers,
    /// Of one number.
    dtype: DType,
    count: u64,
    done: u64,
    decoded: io::Cursor<Vec<u8>>,
}

impl Decoder {
    const BATCH_BYTES: usize = 1 << 16;

    fn next_batch(&mut self) -> Result<Vec<u8>> {
        let (mut bytes, width) = (Vec::new(), self.dtype.block_bytes());
        while bytes.len() < Self::BATCH_BYTES {
            match (self.numbers.next()?, self.done < self.count) {
                (Some(bits), true) => bytes.extend(&self.narrow(bits)?.to_le_bytes()[..width]),
                (None, false) => break,
                _ => return Err(wrong_count(self.count)),
            }
            self.done += 1;
        }
        Ok(bytes)
    }

    /// Checks that the low bytes are all there is to a number. Writers differ on whether they extend
    /// the sign of a small type's bits, so both ways pass.
    fn narrow(&self, bits: u64) -> Result<u64> {
        let width = 8 * self.dtype.block_bytes();
        let value = match width {
            64 => return Ok(bits),
            32 => bits as i64,
            // A negative number in `int32_data` may be written in 32 bits or in 64.
            _ => i64::from(bits as i32),
        };
        if self.dtype == DType::Bool {
            return Ok((value != 0).into());
        }
        if !(-(1 << (width - 1))..1 << width).contains(&value) {
            return Err(Error::malformed(format!("its value {value} is no {}", self.dtype)));
        }
        Ok(bits)
    }
}

impl Read for Decoder {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        if self.decoded.position() == self.decoded.get_ref().len() as u64 {
            let batch = self.next_batch().map_err(|error| error.in_tensor(&self.name))?;
            self.decoded = io::Cursor::new(batch);
        }
        self.decoded.read(out)
    }
}
