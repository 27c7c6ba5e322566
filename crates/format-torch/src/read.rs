//! Reading a file: first its container, which gives a pickle and storages, then what they mean.

use std::collections::HashMap;
use std::sync::Arc;

use tensorferry_archive::Extent;
use tensorferry_pickle::Pickle;
use tensorferry_store::{
    Callable, Checkpoint, Error, ErrorKind, Limits, Notice, PlainFile, ReadOptions, Result, Source,
    VisitEntry, text,
};

use crate::archive::Archive;
use crate::dialect::Torch;
use crate::legacy::{self, Legacy};
use crate::storages::Container;

/// What a file's first bytes show it to be.
pub(crate) enum Kind {
    Zip,
    Legacy,
    /// What `pickle.dump` writes, with each storage inside the pickle.
    PlainPickle,
    Tar,
}

pub(crate) fn kind(file: &Extent) -> Result<Option<Kind>> {
    let head = head(file, 4096)?;
    let mentions = |word: &[u8]| head.windows(word.len()).any(|found| found == word);
    Ok(match head[..] {
        // A length and a JSON object, as safetensors begins. Its first bytes can be anything.
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] => None,
        _ if tensorferry_archive::is_zip(&head) => Some(Kind::Zip),
        _ if legacy::has_magic(&head) => Some(Kind::Legacy),
        _ if matches!(head.get(257..263), Some(b"ustar\0" | b"ustar ")) => Some(Kind::Tar),
        _ if (mentions(b"torch._utils") || mentions(b"torch.nn.")) && is_pickle(file)? => {
            Some(Kind::PlainPickle)
        }
        _ => None,
    })
}

/// The tensors under the root, and a way back to the file for its other values.
pub(crate) fn checkpoint(source: &Arc<dyn Source>, options: &ReadOptions) -> Result<Checkpoint> {
    let (whole, limits) = (Extent::whole(source), options.limits.clone());
    let file = File::open(&whole, &limits)?;
    let constants = match &file.container {
        Container::Archive(archive) => archive.constants(),
        Container::Flat(_) => Vec::new(),
    };
    let mut torch = Torch::new(&file.container, &limits);
    let mut checkpoint = match file.pickle.checkpoint("torch", &mut torch, whole.len, options) {
        Err(error)
            if !constants.is_empty()
                && error.kind() == ErrorKind::NotFound
                && options.root.is_none() =>
        {
            let help = "freezing turns weights into nameless constants; save the module unfrozen";
            return Err(error.with_help(help));
        }
        other => other?,
    };
    checkpoint.notices.extend(constants_notice(&constants, &checkpoint));
    if let Container::Archive(archive) = file.container {
        checkpoint.checksums = archive.storage_checksums;
        checkpoint.checksums.extend(archive.other_checksums);
    }
    checkpoint.variant = file.variant;
    checkpoint.notices.extend(file.notices);
    checkpoint.values.file = Some((source.clone(), limits.clone()));
    checkpoint.values.read_with(move || Ok(plain(&whole, &limits)?.tree));
    Ok(checkpoint)
}

/// Tracing leaves masks and the like as constants, and freezing leaves weights. Only size tells.
fn constants_notice(sizes: &[u64], checkpoint: &Checkpoint) -> Option<Notice> {
    if sizes.is_empty() {
        return None;
    }
    let named = checkpoint.tensors.iter().map(|(_, tensor)| tensor.byte_len());
    let (named, nameless) = (named.fold(0, u64::saturating_add), sizes.iter().sum::<u64>());
    let (count, size) = (text::count(sizes.len(), "constant tensor"), text::size(nameless));
    let message = format!("left out {count} of the TorchScript code, with {size}");
    let notice = if nameless > named / 10 {
        Notice::incomplete(message + "; if it was frozen, save the module unfrozen")
    } else {
        Notice::warning(message)
    };
    Some(notice.with_code("script-constants"))
}

/// All of the file as data.
pub(crate) fn plain(file: &Extent, limits: &Limits) -> Result<PlainFile> {
    let file = File::open(file, limits).map_err(|error| error.in_file(file.source.name()))?;
    let mut torch = Torch::new(&file.container, limits);
    let tree = file.pickle.root().to_plain(&mut torch)?;
    let callables = file.pickle.callables(&torch);
    let checksums = match file.container {
        Container::Archive(archive) => archive.storage_checksums,
        Container::Flat(_) => Vec::new(),
    };
    Ok(PlainFile { tree, callables, checksums })
}

/// The entries of the pickled object's `tables`, one at a time.
pub(crate) fn tables(
    file: &Extent,
    limits: &Limits,
    tables: &[&str],
    visit: &mut VisitEntry<'_>,
) -> Result<Vec<Callable>> {
    let file = File::open(file, limits)?;
    let mut torch = Torch::new(&file.container, limits);
    let object = file.pickle.root();
    for &name in tables {
        if let Some(table) = object.state().unwrap_or(object).get(name) {
            table.for_each_plain_entry(&mut torch, &mut |key, value| visit(name, key, value))?;
        }
    }
    Ok(file.pickle.callables(&torch))
}

/// A file whose container has been read.
pub(crate) struct File {
    pub(crate) pickle: Pickle,
    pub(crate) container: Container,
    variant: String,
    notices: Vec<Notice>,
}

impl File {
    pub(crate) fn open(file: &Extent, limits: &Limits) -> Result<Self> {
        match kind(file)? {
            Some(Kind::Zip) => Self::zip(file, limits),
            Some(Kind::Legacy) => Self::legacy(file, limits),
            Some(Kind::Tar) => Err(tar_error(&head(file, 2048)?)),
            Some(Kind::PlainPickle) => Self::plain_pickle(file, limits),
            None if is_pickle(file)? => Self::plain_pickle(file, limits),
            None if file.len < 4 => Err(Error::truncated(format!("it has {} bytes", file.len))),
            None => Err(Error::malformed(
                "it is not a torch checkpoint, which is a zip archive or a pickle",
            )),
        }
    }

    fn zip(file: &Extent, limits: &Limits) -> Result<Self> {
        let archive = Archive::open(file, limits)?;
        let mut notices = Vec::new();
        if !archive.strangers.is_empty() {
            let names = text::list(&archive.strangers);
            let notice = Notice::warning(format!("ignored other files in the archive: {names}"));
            notices.push(notice.with_code("other-files-in-archive"));
        }
        let (pickle, variant) = (archive.read_pickle()?, archive.variant());
        Ok(Self { pickle, container: Container::Archive(archive), variant, notices })
    }

    fn legacy(file: &Extent, limits: &Limits) -> Result<Self> {
        let Legacy { object, storages, end } = Legacy::open(file, limits)?;
        let mut notices = Vec::new();
        if end < file.range().end {
            let rest = text::size(file.range().end - end);
            let notice = Notice::incomplete(format!(
                "it has {rest} after the last storage, which are a second save or show damage"
            ));
            notices.push(notice.with_code("trailing-bytes"));
        }
        let container = Container::Flat(storages);
        Ok(Self { pickle: object, container, variant: "non-zip".into(), notices })
    }

    fn plain_pickle(file: &Extent, limits: &Limits) -> Result<Self> {
        let pickle = Pickle::read(file.source.clone(), file.range(), limits)?;
        let notices = Vec::from_iter(pickle.trailing_notice());
        let container = Container::Flat(HashMap::new());
        Ok(Self { pickle, container, variant: "plain pickle".into(), notices })
    }
}

fn head(file: &Extent, most: u64) -> Result<Vec<u8>> {
    file.source.read_vec(file.start, file.len.min(most), &Limits::default())
}

/// Only `torch.save` writes a file inside another, so only a whole file can be a bare pickle.
fn is_pickle(file: &Extent) -> Result<bool> {
    Ok(file.start == 0 && Pickle::sniff(&file.source)?)
}

/// Tells torch's first format from other tar archives, by the members that it begins with.
fn tar_error(head: &[u8]) -> Error {
    let members: [&[u8]; 4] = [b"sys_info\0", b"pickle\0", b"tensors\0", b"storages\0"];
    if head.chunks(512).any(|block| members.iter().any(|name| block.starts_with(name))) {
        let help = "load it with `torch.load(path, weights_only=False)`, if you trust it, \
                    and save it again";
        return Error::unsupported("it is in the tar format of torch 0.1, which is not supported")
            .with_help(help);
    }
    Error::unsupported("it is a tar archive, not a file of `torch.save`")
        .with_help("unpack it, and name the checkpoint or folder inside")
}
