//! The form that llama-imatrix wrote before it took to GGUF.
//!
//! It has no magic number. All is little-endian, and a text is a 32-bit length and then its bytes:
//!
//! ```text
//! the number of entries
//! for each:  a name, a number of calls, a number of values, and that many f32: mean × calls
//! optional:  the number of chunks, then the name of the text
//! ```

use std::io::Read;
use std::sync::Arc;

use byteorder::{LE, ReadBytesExt};
use tensorferry_store::{Error, Limit, Limits, Result, Source, SourceReader};

use super::{Imatrix, not_a_matrix};

/// Longer than any tensor's name or any path.
const LONGEST_TEXT: u32 = 4096;

pub(super) fn read(source: Arc<dyn Source>, limits: &Limits) -> Result<Imatrix> {
    let mut reader = SourceReader::new(source, 0);
    if reader.remaining() < 8 {
        return Err(not_a_matrix("it is too short"));
    }
    let entries = number(&mut reader)?;
    if entries == 0 {
        return Err(not_a_matrix("it is not GGUF, and as a .dat file it has no entries"));
    }

    let mut matrix = Imatrix::default();
    for entry in 0..entries {
        let name = text(&mut reader)?;
        limits.check(Limit::Tensors, entry.into())?;
        let calls = number(&mut reader)?.max(1);
        let len = number(&mut reader)?;
        need(&reader, 4 * u64::from(len))?;
        let mut energies = vec![0.0; len as usize];
        reader.read_f32_into::<LE>(&mut energies)?;
        for energy in &mut energies {
            *energy /= calls as f32;
        }
        if energies.iter().any(|&energy| energy != 0.0) {
            matrix.insert(&name, energies)?;
        }
    }
    if matrix.energies.is_empty() {
        return Err(not_a_matrix("all its values are zero, so no text was measured"));
    }

    if reader.remaining() > 0 {
        matrix.chunks = number(&mut reader)?;
    }
    if reader.remaining() > 0 {
        matrix.dataset = Some(text(&mut reader)?).filter(|name| !name.is_empty());
    }
    Ok(matrix)
}

fn need(reader: &SourceReader, bytes: u64) -> Result<()> {
    if reader.remaining() < bytes {
        let at = reader.position();
        return Err(Error::truncated(format!("the importance matrix needs {bytes} bytes at {at}")));
    }
    Ok(())
}

fn number(reader: &mut SourceReader) -> Result<u32> {
    need(reader, 4)?;
    Ok(reader.read_u32::<LE>()?)
}

fn text(reader: &mut SourceReader) -> Result<String> {
    let len = number(reader)?;
    if len > LONGEST_TEXT {
        return Err(not_a_matrix("it is neither GGUF nor a .dat file"));
    }
    need(reader, len.into())?;
    let mut bytes = vec![0; len as usize];
    reader.read_exact(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}
