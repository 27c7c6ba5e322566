//! What stands before an array: a magic string, a version, a length, and a Python dict as text.

use std::io::Read;

use tensorferry_store::{Error, Limits, Result};

use crate::literal;

pub(crate) const MAGIC: &[u8; 6] = b"\x93NUMPY";
/// Where numpy starts the data, so that it can be mapped.
const ALIGNMENT: usize = 64;
/// numpy itself refuses more than 10,000 bytes unless it is told to trust the file.
const LONGEST: u64 = 1 << 20;

pub(crate) struct Header {
    /// The type as numpy spells it, such as `<f4`; `None` for a record with fields.
    pub(crate) descr: Option<String>,
    pub(crate) fortran_order: bool,
    pub(crate) shape: Vec<usize>,
    /// Its own size, which is the offset of the data.
    pub(crate) len: u64,
}

impl Header {
    /// Reads the header at the start of `file`, and no further.
    pub(crate) fn read(mut file: impl Read, limits: &Limits) -> Result<Self> {
        let mut start = [0; 8];
        file.read_exact(&mut start)?;
        let width = match start.strip_prefix(MAGIC) {
            Some([1, _]) => 2,
            Some([2 | 3, _]) => 4,
            Some([newer, _]) => {
                return Err(Error::unsupported(format!("version {newer} of .npy is not known")));
            }
            _ => return Err(Error::malformed("it does not begin as a numpy array does")),
        };
        let mut len = [0; 8];
        file.read_exact(&mut len[..width])?;
        let len = u64::from_le_bytes(len);
        limits.check(tensorferry_store::Limit::HeaderBytes, len)?;
        if len > LONGEST {
            return Err(damaged());
        }
        let mut text = vec![0; len as usize];
        file.read_exact(&mut text)?;
        // Only the names of a record's fields can be other than ASCII, and they are not used.
        let text = String::from_utf8_lossy(&text);
        Self::parse(&text, (start.len() + width) as u64 + len).ok_or_else(damaged)
    }

    fn parse(text: &str, len: u64) -> Option<Self> {
        let entries = literal::entries(text)?;
        let value = |key| Some(entries.iter().rfind(|(found, _)| *found == key)?.1);
        let fortran_order = match value("fortran_order")? {
            "True" => true,
            "False" => false,
            _ => return None,
        };
        let descr = literal::string(value("descr")?).map(str::to_owned);
        Some(Self { descr, fortran_order, shape: literal::sizes(value("shape")?)?, len })
    }
}

fn damaged() -> Error {
    Error::malformed("the array's header is damaged").with_help("fetch the file again")
}

/// The header of a row-major array, in version 1.0. No shape is too long for that.
pub(crate) fn encode(descr: &str, shape: &[usize]) -> Vec<u8> {
    let extents: Vec<String> = shape.iter().map(usize::to_string).collect();
    let (extents, comma) = (extents.join(", "), if shape.len() == 1 { "," } else { "" });
    let dict =
        format!("{{'descr': '{descr}', 'fortran_order': False, 'shape': ({extents}{comma}), }}");
    let fixed = MAGIC.len() + 4;
    let len = (fixed + dict.len() + 1).next_multiple_of(ALIGNMENT) - fixed;
    let text = format!("{dict:0$}\n", len - 1);
    [MAGIC, &[1, 0][..], &(len as u16).to_le_bytes(), text.as_bytes()].concat()
}
