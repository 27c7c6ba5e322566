//! Roots, names and reports.

use tensorferry_store::{
    Callable, Checkpoint, ErrorKind, Flaw, NoticeKind, Outline, ReadOptions, Result,
};

use crate::{names, pickle, read, read_with};

fn read_root(opcodes: &str, root: &str) -> Result<Checkpoint> {
    read_with(&pickle(opcodes), &ReadOptions::default().with_root(root))
}

const TRAINING: &str = "(Vepoch\nI3\nVmodel\n(Va\n@dVopt\n(Vstate\n(@@ldVstate_dict\n(Vb\n@dd";
const DAMAGED_ARRAY: &str = "cnumpy.core.numeric\n_frombuffer\n)R";

#[test]
fn the_default_root_goes_by_rank_and_says_what_is_left() -> Result<()> {
    let checkpoint = read(TRAINING)?;
    assert_eq!((checkpoint.root.as_deref(), names(&checkpoint)), (Some("state_dict"), vec!["b"]));
    assert!(checkpoint.notices[0].message.contains("model (1 tensor), opt (2 tensors), epoch"));
    assert_eq!(checkpoint.outline[0], Outline::new("epoch", "3", 0));
    assert_eq!(checkpoint.outline[3], Outline::new("opt.state", "list of 2", 2));
    Ok(())
}

#[test]
fn only_a_container_of_tensors_is_a_default_root() -> Result<()> {
    let checkpoint = read("(Vstate_dict\n}Vmodel\n@Vmodule\nVname\nd")?;
    assert_eq!((checkpoint.root.as_deref(), names(&checkpoint)), (None, vec!["model"]));
    assert_eq!(
        checkpoint.notices[0].message,
        "left out values that are not tensors: state_dict, module"
    );
    Ok(())
}

#[test]
fn a_flat_state_dict_has_nothing_to_report() -> Result<()> {
    let checkpoint = read("(Va\n@Vb\n@d")?;
    assert!(checkpoint.notices.is_empty() && checkpoint.outline.is_empty());
    Ok(())
}

#[test]
fn a_root_is_a_path_whose_keys_may_have_dots() -> Result<()> {
    assert_eq!(
        names(&read_root(TRAINING, ".")?),
        ["model.a", "opt.state.0", "opt.state.1", "state_dict.b"]
    );
    assert_eq!(names(&read_root(TRAINING, "opt.state")?), ["0", "1"]);
    assert_eq!(names(&read_root(TRAINING, "opt.state.1")?), ["tensor"]);
    assert_eq!(names(&read_root("(Va\n(Vx\n@dVa.b\n(Vc\n(Vy\n@ddd", "a.b.c")?), ["y"]);
    for missing in ["epoch", "opt.", "", "mod"] {
        let error = read_root(TRAINING, missing).unwrap_err();
        assert!(error.help().unwrap().contains("model, opt, state_dict"), "{error}");
    }
    assert!(
        read_root("(Vnet.w\n@d", "net")
            .unwrap_err()
            .help()
            .unwrap()
            .contains("options.filter.include = 'net.*'")
    );
    Ok(())
}

#[test]
fn a_tensor_in_an_unknown_place_is_reported() -> Result<()> {
    for (place, path) in [
        ("cm\nC\n)R(Vt\n@db", "x.t"),
        ("cm\nC\n)R(N(Vslot\n@dtb", "x.slot"),
        ("cm\nC\n)R@b", "x.0"),
        ("cm\nf\n(N@tR", "x.1"),
        ("(@im\nC\n", "x.0"),
        ("(cm\nC\n@o", "x.0"),
        ("cm\nC\n)(Vk\n@d\u{92}", "x.1.k"),
        ("(@Nd", "x.0"),
        ("@Q", "x.0"),
        ("Ncm\nsetter\n(@tR0", "0.0"),
    ] {
        let opcodes = format!("(Vw\n@Vx\n{place}d");
        let checkpoint = read(&opcodes)?;
        assert_eq!(
            (names(&checkpoint), checkpoint.notices[0].kind),
            (vec!["w"], NoticeKind::Warning)
        );
        assert!(
            checkpoint.notices[0].message.contains(&format!(": {path};")),
            "{:?}",
            checkpoint.notices
        );
        assert_eq!(names(&read_root(&opcodes, path)?), ["tensor"]);
    }
    Ok(())
}

#[test]
fn an_unknown_object_is_opened_when_there_is_nothing_else() -> Result<()> {
    assert_eq!(names(&read("cm\nC\n)R(Va\n@Vb\ncm\nC\n)R(Vc\n@dbdb")?), ["a", "b.c"]);
    assert!(read("cm\nf\n(@tR").unwrap_err().help().unwrap().contains("options.opener.root"));
    Ok(())
}

#[test]
fn damage_matters_only_under_the_root() -> Result<()> {
    let opcodes = format!("(Vmodel\n(Vw\n@dVopt\n({DAMAGED_ARRAY}ld");
    assert_eq!(names(&read(&opcodes)?), ["w"]);
    let error = read_root(&opcodes, ".").unwrap_err();
    assert_eq!(
        (error.kind(), error.tensor(), error.file()),
        (ErrorKind::Malformed, Some("opt.0"), Some("test.pkl"))
    );
    Ok(())
}

#[test]
fn two_tensors_cannot_have_one_name() {
    for opcodes in ["(Va\n@Va\n@d", "(Va.b\n@Va\n(Vb\n@dd", "(I1\n@V1\n@d"] {
        assert!(read(opcodes).unwrap_err().message().contains("duplicate"));
    }
}

#[test]
fn callables_are_listed_and_never_assumed_ordinary() -> Result<()> {
    let checkpoint =
        read("(@c__builtin__\nprint\n)Rc__builtin__\nset\nVnumpy\nVdtype.mro\n\u{93}l")?;
    let unusual: Vec<_> =
        checkpoint.callables.iter().filter(|it| !it.ordinary).map(|it| &it.name).collect();
    assert_eq!(unusual, ["builtins.print", "numpy.dtype.mro"]);
    assert!(checkpoint.callables.contains(&Callable::new("builtins.set", true)));
    assert!(
        read("cbuiltins\nprint\n)R")
            .unwrap_err()
            .message()
            .contains("no tensors; it names builtins.print")
    );
    Ok(())
}

const ADAM: &str = "(Vstate\n(I0\n@dVparam_groups\n]d";

#[test]
fn an_optimizers_state_is_left_out_wherever_it_lies() -> Result<()> {
    for (opcodes, weights) in [
        (format!("(Vg\n(Vw\n@dVd\n(Vw\n@dVadam\n{ADAM}d"), &["g.w", "d.w"][..]),
        (format!("(Vw\n@Vboth\n({ADAM}{ADAM}ld"), &["w"]),
        (format!("(Vg\n(Vw\n@Vopt\n{ADAM}dd"), &["g.w"]),
        (format!("(Vw\n@Vpickled\nctorch.optim\nAdam\n)R{ADAM}bd"), &["w"]),
        ("(Vnet\n(Vw\n@dVoptimizer\n(Vw_moment1\n@dd".into(), &["net.w"]),
    ] {
        let checkpoint = read(&opcodes)?;
        assert_eq!(names(&checkpoint), weights);
        let codes: Vec<&str> = checkpoint.notices.iter().map(|notice| notice.code()).collect();
        assert_eq!(codes, ["optimizer-left-out"], "{opcodes}");
    }
    let both = format!("(Vw\n@Vadam\n{ADAM}d");
    assert_eq!(names(&read_root(&both, ".")?), ["w", "adam.state.0"]);
    assert_eq!(names(&read_root(&both, "adam")?), ["state.0"]);
    assert_eq!(names(&read(&format!("(Voptimizer\n{ADAM}d"))?), ["optimizer.state.0"]);
    Ok(())
}

#[test]
fn what_is_only_called_opt_may_be_a_model_and_stays() -> Result<()> {
    let checkpoint = read("(Vvit\n(Vw\n@dVopt\n(Vw\n@dd")?;
    assert_eq!(names(&checkpoint), ["vit.w", "opt.w"]);
    assert_eq!(checkpoint.notices[0].code(), "optimizer-among-weights");
    Ok(())
}

#[test]
fn weights_in_an_unknown_object_make_the_rest_incomplete_and_a_meters_value_does_not() -> Result<()>
{
    const PAIR: &str =
        "cnumpy.core.numeric\n_frombuffer\n(C\x02xycnumpy\ndtype\n(Vu1\ntR(I1\nI2\ntVC\ntR";
    for (held, flaw) in [(PAIR, Some(Flaw::Incomplete)), ("@", None)] {
        let checkpoint = read(&format!("(Vloss\n@Vlearner\ncm\nC\n)R(Vw\n{held}dbd"))?;
        assert_eq!(checkpoint.notices[0].flaw(), flaw);
    }
    Ok(())
}
