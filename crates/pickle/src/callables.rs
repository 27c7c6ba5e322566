//! The callables that only build plain data. `getattr`, `eval` and their like are absent on purpose.

const PLAIN_DATA: &[(&str, &[&str])] = &[
    ("_codecs", &["encode"]),
    ("argparse", &["Namespace"]),
    (
        "builtins",
        &["bool", "bytearray", "bytes", "complex", "dict", "float", "frozenset", "int", "list"],
    ),
    ("builtins", &["long", "object", "range", "set", "slice", "str", "tuple", "unicode", "xrange"]),
    ("collections", &["Counter", "OrderedDict", "defaultdict", "deque"]),
    ("copyreg", &["_reconstructor"]),
    ("datetime", &["date", "datetime", "time", "timedelta", "timezone"]),
    ("decimal", &["Decimal"]),
    ("fractions", &["Fraction"]),
    ("ml_dtypes", &["bfloat16", "float8_e4m3fn", "float8_e5m2"]),
    ("numpy", &["dtype", "matrix", "ndarray"]),
    ("numpy._core.multiarray", &["_reconstruct", "scalar"]),
    ("numpy._core.numeric", &["_frombuffer"]),
    ("numpy.core.multiarray", &["_reconstruct", "scalar"]),
    ("numpy.core.numeric", &["_frombuffer"]),
    ("pathlib", PATHS),
    ("pathlib._local", PATHS),
    ("types", &["SimpleNamespace"]),
];

const PATHS: &[&str] = &["Path", "PosixPath", "PurePosixPath", "PureWindowsPath", "WindowsPath"];

pub(crate) fn builds_plain_data(callable: &str) -> bool {
    callable.rsplit_once('.').is_some_and(|(module, name)| {
        PLAIN_DATA.iter().any(|(known, names)| *known == module && names.contains(&name))
    })
}
