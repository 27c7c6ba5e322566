//! Writing a pickle onto a [`Layout`].

use tensorferry_store::{DType, Error, Layout, Metadata, Result, Tensor};

use crate::opcode::*;

/// Writes one value, part by part. A container's method takes a closure that writes its content.
///
/// Apart from [`array`](Self::array), it uses only opcodes that torch's restricted loader accepts.
#[derive(Debug)]
pub struct Pickler {
    layout: Layout,
    /// The globals written so far, by their keys in the memo.
    globals: Vec<String>,
}

impl Pickler {
    /// Starts a pickle that states `protocol`: 2, or 4 if it is to have arrays.
    pub fn new(protocol: u8) -> Self {
        Self { layout: Layout::from_bytes([PROTO, protocol]), globals: Vec::new() }
    }

    /// Ends the pickle. It has no place for `metadata`, so the layout gets a notice of what is lost.
    pub fn finish(mut self, metadata: &Metadata) -> Layout {
        if let Some(notice) = metadata.left_out_notice() {
            self.layout.push_notice(notice);
        }
        self.put(&[STOP]);
        self.layout
    }

    /// Writes a `bool`.
    pub fn bool(&mut self, flag: bool) -> &mut Self {
        self.put(&[if flag { NEWTRUE } else { NEWFALSE }])
    }

    /// Writes an `int`.
    pub fn int(&mut self, number: u64) -> &mut Self {
        match number {
            ..0x100 => self.put(&[BININT1, number as u8]),
            0x100..0x8000_0000 => self.put(&[BININT]).put(&(number as u32).to_le_bytes()),
            _ => self.put(&[LONG1, 9]).put(&number.to_le_bytes()).put(&[0]),
        }
    }

    /// Writes an `int` that may be negative or large.
    pub fn wide_int(&mut self, number: i128) -> &mut Self {
        match u64::try_from(number) {
            Ok(number) => self.int(number),
            Err(_) => self.put(&[LONG1, 16]).put(&number.to_le_bytes()),
        }
    }

    /// Writes a tuple of `int`.
    pub fn sizes(&mut self, sizes: &[usize]) -> &mut Self {
        sizes
            .iter()
            .fold(self.put(&[MARK]), |pickler, &size| pickler.int(size as u64))
            .put(&[TUPLE])
    }

    /// Writes a `str`.
    pub fn str(&mut self, text: &str) -> Result<&mut Self> {
        let len = u32::try_from(text.len())
            .map_err(|_| Error::unsupported("a name is longer than 4 GiB"))?;
        Ok(self.put(&[BINUNICODE]).put(&len.to_le_bytes()).put(text.as_bytes()))
    }

    /// Writes a reference to a class, function or constant.
    pub fn global(&mut self, module: &str, name: &str) -> &mut Self {
        let lines = format!("{module}\n{name}\n");
        if let Some(key) = self.globals.iter().position(|known| *known == lines) {
            return self.put(&[BINGET, key as u8]);
        }
        self.put(&[GLOBAL]).put(lines.as_bytes());
        if let Ok(key) = u8::try_from(self.globals.len()) {
            self.put(&[BINPUT, key]).globals.push(lines);
        }
        self
    }

    /// Writes a tuple.
    pub fn tuple(
        &mut self,
        items: impl FnOnce(&mut Self) -> Result<&mut Self>,
    ) -> Result<&mut Self> {
        Ok(items(self.put(&[MARK]))?.put(&[TUPLE]))
    }

    /// Writes a call of `module.name`.
    pub fn call(
        &mut self,
        module: &str,
        name: &str,
        args: impl FnOnce(&mut Self) -> Result<&mut Self>,
    ) -> Result<&mut Self> {
        Ok(self.global(module, name).tuple(args)?.put(&[REDUCE]))
    }

    /// Writes a persistent id that is a tuple.
    pub fn persistent_id(
        &mut self,
        items: impl FnOnce(&mut Self) -> Result<&mut Self>,
    ) -> Result<&mut Self> {
        Ok(self.tuple(items)?.put(&[BINPERSID]))
    }

    /// Writes a dict, inside one more dict for each dotted part of `key`. `entries` writes keys and values
    /// in turn.
    pub fn dict_under(
        &mut self,
        key: Option<&str>,
        entries: impl FnOnce(&mut Self) -> Result<&mut Self>,
    ) -> Result<&mut Self> {
        self.under(key, |pickler| pickler.put(&[EMPTY_DICT]).set_items(entries))
    }

    /// Adds to the dict that was written last. `entries` writes keys and values in turn.
    pub fn set_items(
        &mut self,
        entries: impl FnOnce(&mut Self) -> Result<&mut Self>,
    ) -> Result<&mut Self> {
        Ok(entries(self.put(&[MARK]))?.put(&[SETITEMS]))
    }

    /// Gives the object that was written last the attributes in the dict that `state` writes.
    pub fn set_state(
        &mut self,
        state: impl FnOnce(&mut Self) -> Result<&mut Self>,
    ) -> Result<&mut Self> {
        Ok(state(self)?.put(&[BUILD]))
    }

    /// Writes `value` inside one dict for each dotted part of `key`.
    pub fn under(
        &mut self,
        key: Option<&str>,
        value: impl FnOnce(&mut Self) -> Result<&mut Self>,
    ) -> Result<&mut Self> {
        let parts: Vec<&str> = key.iter().flat_map(|key| key.split('.')).collect();
        if parts.contains(&"") {
            return Err(Error::invalid(format!("the key `{}` has an empty part", parts.join(".")))
                .with_help("give a key such as `state_dict` or `ema.shadow`"));
        }
        for part in &parts {
            self.put(&[EMPTY_DICT]).str(part)?;
        }
        Ok(value(self)?.put(&vec![SETITEM; parts.len()]))
    }

    /// Writes a numpy array that numpy 1 and 2 both load. Errors call it `name`.
    pub fn array(&mut self, name: &str, tensor: &Tensor) -> Result<&mut Self> {
        let dtype = tensor.dtype();
        let (code, _) = (DType::NUMPY_CODES.iter().find(|row| row.1 == dtype))
            .ok_or_else(|| Error::unsupported(format!("numpy has no {dtype}")).in_tensor(name))?;
        self.call("numpy.core.multiarray", "_reconstruct", |args| {
            Ok(args.global("numpy", "ndarray").sizes(&[0]).put(&[SHORT_BINBYTES, 1, b'b']))
        })?;
        self.put(&[MARK])
            .int(1)
            .sizes(tensor.shape())
            .dtype(code, dtype.block_bytes())?
            .bool(false);
        match u32::try_from(tensor.byte_len()) {
            Ok(len) => self.put(&[BINBYTES]).put(&len.to_le_bytes()),
            Err(_) => self.put(&[BINBYTES8]).put(&tensor.byte_len().to_le_bytes()),
        };
        self.layout.push_tensor(name, tensor.clone())?;
        Ok(self.put(&[TUPLE, BUILD]))
    }

    fn dtype(&mut self, code: &str, width: usize) -> Result<&mut Self> {
        const MINUS_ONE: [u8; 3] = [LONG1, 1, 0xff];
        self.call("numpy", "dtype", |args| Ok(args.str(code)?.bool(false).bool(true)))?;
        // Version, byte order, then no subarray, names, fields, size, alignment or flags of its own.
        self.put(&[MARK]).int(3).str(if width == 1 { "|" } else { "<" })?;
        Ok(self.put(&[NONE; 3]).put(&MINUS_ONE).put(&MINUS_ONE).int(0).put(&[TUPLE, BUILD]))
    }

    pub(crate) fn put(&mut self, bytes: &[u8]) -> &mut Self {
        self.layout.push_bytes(bytes);
        self
    }
}
