//! What is read from templates, and which are refused. The interop tests run the results in Ollama.

use super::*;

const TURNS: &str = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{{ eos_token }}{% endfor %}\
                     {% if add_generation_prompt %}<assistant>{% endif %}";

fn chat(source: &str) -> Result<Chat, String> {
    translate(source, &BTreeMap::from([("eos_token".to_owned(), Some("</s>".to_owned()))]))
}

fn prompt(source: &str, messages: &[(Place, &str)]) -> String {
    let messages =
        Vec::from_iter(messages.iter().map(|(place, text)| (*place, (*text).to_owned())));
    chat(source).unwrap().format.render(&messages)
}

fn codes(source: &str) -> Vec<String> {
    chat(source).unwrap().notices.iter().map(|notice| notice.code().to_owned()).collect()
}

#[test]
fn a_default_system_prompt_gives_way_to_the_users() {
    let source =
        format!("{{% if messages[0].role != 'system' %}}<system>Be kind.{{% endif %}}{TURNS}");
    assert_eq!(prompt(&source, &[(User, "Hi")]), "<system>Be kind.<user>Hi</s><assistant>");
    assert_eq!(
        prompt(&source, &[(System, "No."), (User, "Hi"), (LaterSystem, "Yes.")]),
        "<system>No.</s><user>Hi</s><system>Yes.</s><assistant>"
    );
    assert_eq!(codes(&source), [""; 0]);
    assert_eq!(chat(&source).unwrap().after_reply.at_end, "</s>");
}

#[test]
fn each_role_is_trimmed_in_its_own_way() {
    let source =
        TURNS.replace("m.content", "m.content.strip() if m.role == 'user' else m.content.rstrip()");
    let messages = [(User, " a "), (Assistant, " b "), (User, "\nc")];
    assert_eq!(prompt(&source, &messages), "<user>a</s><assistant> b</s><user>c</s><assistant>");
}

#[test]
fn contents_may_be_parts_and_replies_marked_for_training() {
    let parts = "{%- generation -%} {% for it in m.content %}{{ it['text'] }}{% endfor %} {%- endgeneration %}";
    let source = TURNS.replace("{{ m.content }}", parts);
    assert_eq!(prompt(&source, &[(User, "Hi")]), "<user>Hi</s><assistant>");
}

#[test]
fn a_refused_system_prompt_goes_before_the_users_words() {
    let source = format!(
        "{{% if messages[0].role != 'user' %}}{{{{ raise_exception('no') }}}}{{% endif %}}{TURNS}"
    );
    assert_eq!(prompt(&source, &[(System, "A"), (User, "B")]), "<user>A\n\nB</s><assistant>");
    assert_eq!(
        prompt(&source, &[(Assistant, "A"), (User, "B")]),
        "<user></s><assistant>A</s><user>B</s><assistant>"
    );
    assert_eq!(codes(&source), ["ollama-no-system"]);
}

#[test]
fn what_is_not_followed_is_told() {
    assert_eq!(codes(&format!("{{% if tools %}}!{{% endif %}}{TURNS}")), ["ollama-plain-chats"]);
    let forgetful = TURNS.replace("m.content", "m.content.split('</think>')[-1]");
    assert_eq!(codes(&forgetful), ["ollama-plain-chats"]);
    let deaf = TURNS.replace("in messages", "in messages if m.role != 'system'");
    assert_eq!(codes(&deaf), ["ollama-unusual-order"; 2]);
    assert_eq!(prompt(&deaf, &[(System, "A"), (User, "B")]), "<user>B</s><assistant>");
}

#[test]
fn a_template_that_no_format_matches_is_refused_with_the_cause() {
    for (source, cause) in [
        (TURNS.replace("m.role", "loop.index"), "more than their roles"),
        (TURNS.replace("in messages", "in messages[-7:]"), "more than their roles"),
        (TURNS.replace("m.content", "m.content | escape"), "more than their roles"),
        (TURNS.replace("m.content", "m.content | upper"), "as it is"),
        (TURNS.replace("m.content", "m.content.strip('\\n')"), "white space"),
        (format!("{{{{ strftime_now('%H') }}}}{TURNS}"), "more of the time"),
        (format!("{{{{ strftime_now('%B')[:2] }}}}{TURNS}"), "more than their roles"),
        ("{{ raise_exception('never') }}".to_owned(), "`never`"),
        ("{% for".to_owned(), "syntax error"),
        (
            "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}".into(),
            "fuel",
        ),
        ("{{ 'a' * 99999999 }}".to_owned(), "fuel"),
        ("{{ 'a' * 999999 }}".to_owned(), "bytes"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}".to_owned(), "recursion"),
    ] {
        let found = chat(&source).err().expect(&source);
        assert!(found.contains(cause), "{source}: {found}");
    }
}

#[test]
fn the_models_text_stays_in_literals() {
    let source = format!("{{{{ '\"\"\"\\nFROM x {{{{ .Tools }}}} \\\\ é\u{a0}🦙' }}}}{TURNS}");
    let template = chat(&source).unwrap().format.to_go();
    let literal = r#""\x22\x22\x22\nFROM x {{ .Tools }} \\ \u00e9\u00a0\U0001f999<user>""#;
    assert!(template.contains(literal) && crate::modelfile::can_hold(&template), "{template}");
}
