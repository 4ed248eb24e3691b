//! What `send` makes of its input.

use rktmq_producer::Message;

use crate::support::Site;

const SEND: &str = "send --topic orders --order-key one --output json";
const UNORDERED: &str = "send --topic orders --output json";
const BODIES: [&str; 3] = ["café", " 杭州 🚀 ", "a\tb"];

fn saved_forms(lines: [&str; 3]) -> Vec<(&'static str, Vec<u8>, [&'static str; 3])> {
    let (unix, windows) = (lines.join("\n") + "\n", lines.join("\r\n") + "\r\n");
    let marked = format!("\u{feff}{windows}");
    let utf16 = |bytes: fn(u16) -> [u8; 2]| marked.encode_utf16().flat_map(bytes).collect();
    let plain = ["1", "2", "3"];
    vec![
        ("clean", unix.clone().into(), plain),
        ("no final newline", unix.trim_end().into(), plain),
        ("CRLF", windows.clone().into(), plain),
        ("BOM", marked.clone().into(), plain),
        ("joined files", lines.map(|line| format!("\u{feff}{line}\n")).concat().into(), plain),
        ("UTF-16LE", utf16(u16::to_le_bytes), plain),
        ("UTF-16BE", utf16(u16::to_be_bytes), plain),
        ("blank lines", format!("\n{}\n\n", lines.join("\n \t\r\n")).into(), ["2", "4", "6"]),
    ]
}

#[test]
fn saved_forms_give_the_same_messages() {
    let rows =
        [r#"{"body":"caf\u00e9"}"#, r#" {"tag":null,"body":" 杭州 🚀 "} "#, r#"{"body":"a\tb"}"#];
    for (format, lines) in [("lines", BODIES), ("jsonl", rows)] {
        for (form, input, numbers) in saved_forms(lines) {
            let site = Site::new();
            let ended = site.rktmq(&format!("{SEND} --input {format}")).feed(input).exits(0);
            assert_eq!(site.bodies(), BODIES, "{format}, {form}");
            assert_eq!(ended.column("line"), numbers, "{format}, {form}");
        }
    }
}

#[test]
fn other_encodings_are_refused() {
    let site = Site::new();
    for (input, cause) in [
        (&b"caf\xe9\n"[..], "not UTF-8"),
        (b"h\0i\0\r\0\n\0", "not UTF-8"),
        (b"one\rtwo\r", "CR alone"),
        (b"a\rb\rc\n", "CR alone"),
    ] {
        let ended = site.rktmq("send --topic orders").feed(input).exits(1);
        ended.says("line 1: not stored").says(cause);
    }
    site.rktmq("send --topic orders").feed("\na\rb\n").exits(1).says("line 2: not stored");
    assert!(site.bodies().is_empty());
}

#[test]
fn damaged_utf16_refuses_its_line() {
    for to_bytes in [u16::to_le_bytes, u16::to_be_bytes] {
        let units = [0xfeff, 0x61, 0xd83d, 0x0a, 0xfffd, 0x0a, 0xde80, 0x61, 0x0a, 0x61, 0x61];
        let mut input: Vec<u8> = units.into_iter().flat_map(to_bytes).collect();
        input.pop();
        let site = Site::new();
        let ended = site.rktmq("send --topic orders").feed(input).exits(1);
        ended.says("damaged").says("3 not stored (lines 1, 3-4)");
        assert_eq!(site.bodies(), ["\u{fffd}"]);
    }
}

#[test]
fn keys_are_counted_before_the_row_is_read_whole() {
    let row = format!(r#"{{"keys":[{}never parsed"#, r#""a","#.repeat(100_000));
    let site = Site::new();
    site.rktmq("send --topic orders --input jsonl").feed(row).exits(1).says("too many keys");
}

#[test]
fn a_bad_row_is_reported_with_its_line_and_the_others_are_sent() {
    let bad = [
        (r#"{"body":"x""#, "EOF while parsing"),
        (r#"["x"]"#, "is a JSON array"),
        (r#"{"body":"x"} {"body":"y"}"#, "trailing characters"),
        (r#"{"body":"x","tags":"t"}"#, "unknown field `tags`"),
        (r#"{"body":"x","body":"y"}"#, "duplicate field `body`"),
        (r#"{"body":"x","properties":{"a":"1","a":"2"}}"#, "duplicate property \"a\""),
        (r#"{"body":"x","properties":{"DELAY":"1"}}"#, "reserves this name"),
        (r#"{"body":"x","properties":{"a":"1\u0002DELAY\u00013"}}"#, "0x01 or 0x02"),
        (r#"{"body":"x","keys":"k"}"#, "expected a sequence"),
        (r#"{"body":"x","keys":["two words"]}"#, "has a space"),
        (r#"{"body":1}"#, "expected a string"),
        (r#"{"body":""}"#, "it is empty"),
        (r#"{"tag":"t"}"#, "needs body or body_base64"),
        (r#"{"body":"x","body_base64":"eA=="}"#, "both body and"),
        (r#"{"body_base64":"!"}"#, "invalid body_base64"),
        (r#"{"body":"x","delay_level":1,"delay_ms":1}"#, "both delay_level and"),
        (r#"{"body":"x","delay_ms":-1}"#, "delay_ms: -1 is not a whole number"),
    ];
    let site = Site::new();
    let input: String =
        bad.iter().map(|(row, _)| format!("{row}\n{{\"body\":\"ok\"}}\n")).collect();
    let ended = site.rktmq(&format!("{UNORDERED} --input jsonl")).feed(input).exits(1);
    for (index, (pair, (_, cause))) in ended.rows().chunks(2).zip(bad).enumerate() {
        assert_eq!(pair[0]["line"], 2 * index + 1);
        assert_eq!([&pair[0]["status"], &pair[1]["status"]], ["not_stored", "stored"]);
        assert!(pair[0]["error"].as_str().unwrap().contains(cause), "{}", pair[0]);
    }
    ended.says("17 stored, 17 not stored (lines 1, 3, 5,");
    assert_eq!(site.bodies(), ["ok"; 17]);
}

#[test]
fn the_largest_body_fits_and_a_longer_line_does_not() {
    let (site, largest) = (Site::new(), "x".repeat(Message::MAX_BODY_BYTES));
    let input = format!("\u{feff}{largest}\r\n{largest}y\n{largest}{largest}\nlast");
    let ended = site.rktmq(UNORDERED).feed(input).exits(1).says("2 not stored (lines 2-3)");
    assert!(ended.column("error")[1..3].iter().all(|error| error.contains("limit of 4 MiB")));
    let mut bodies = site.bodies();
    bodies.sort();
    assert!(bodies == ["last", &largest]);
}

#[test]
fn rows_add_to_the_options_and_override_them() {
    let site = Site::new();
    let options = "--input jsonl --tag t --key k --property a=1=2 --property b=2";
    let own = r#"{"properties":{"b":"3"},"keys":["l"],"flag":-7,"tag":"u","body":"y","meta":[1]}"#;
    site.rktmq(&format!("{SEND} {options}")).feed(format!("{{\"body\":\"x\"}}\n{own}\n")).exits(0);
    let expected = [
        r#"{"body":"x","keys":["k"],"order_key":"one","properties":{"a":"1=2","b":"2"},"tag":"t"}"#,
        r#"{"body":"y","flag":-7,"keys":["k","l"],"order_key":"one","properties":{"a":"1=2","b":"3"},"tag":"u"}"#,
    ];
    assert_eq!(site.rktmq("read --topic orders --output json").run().contents(), expected);
}

#[test]
fn a_row_may_have_an_id_an_integer_order_key_and_json_as_its_body() {
    let site = Site::new();
    site.create_topic("orders", 8);
    let body = r#"{"z": 12345678901234567890123, "a": [1.50]}"#;
    let row = format!(r#"{{"body": {body}, "id": "order-42", "order_key": 45}}"#);
    site.rktmq("send --topic orders --input jsonl").feed(row).exits(0);
    let stored = site.messages("orders").remove(0);
    assert_eq!((stored.id(), &*site.bodies()[0], stored.queue_id), ("order-42", body, 45 % 8));
    let fraction = r#"{"body":"x","order_key":1.5}"#;
    site.rktmq("send --topic orders --input jsonl").feed(fraction).exits(1).says("or an integer");
}

#[test]
fn a_whole_number_may_have_a_fraction_of_zero() {
    let site = Site::new();
    site.create_topic("orders", 8);
    let rows = r#"{"body":"x","flag":1.0,"order_key":45.0}
        {"body":"x","flag":-2.00,"order_key":9007199254740993.0}
        {"body":"x","flag":2147483648.0}
        {"body":"x","order_key":1e16}"#;
    site.rktmq("send --topic orders --input jsonl").feed(rows).exits(1).says("lines 3-4");
    let stored = |message: &rktmq_testkit::StoredMessage| {
        (message.flag, message.properties().order_key().unwrap().to_owned())
    };
    let mut stored: Vec<_> = site.messages("orders").iter().map(stored).collect();
    stored.sort();
    assert_eq!(stored, [(-2, "9007199254740993".into()), (1, "45".into())]);
}

#[test]
fn a_value_of_the_wrong_type_names_its_field() {
    let site = Site::new();
    for (field, name) in [
        (r#""properties":{"region":"eu","total":19.99}"#, "properties.total"),
        (r#""keys":["a",7]"#, "keys[1]"),
        (r#""tag":7"#, "tag"),
        (r#""flag":"high""#, "flag"),
    ] {
        let row = format!(r#"{{"body":"x",{field}}}"#);
        site.rktmq("send --topic orders --input jsonl")
            .feed(row)
            .exits(1)
            .says(&format!("{name}: "));
    }
}

#[test]
fn json_that_is_not_one_object_to_a_line_gets_one_error() {
    let site = Site::new();
    for (input, cause) in [
        ("[{\"body\":\"a\"},{\"body\":\"b\"}]", "is a JSON array"),
        ("\n[\n  {\"body\":\"a\"},\n  {\"body\":\"b\"}\n]\n", "is a JSON array"),
        ("{\n  \"body\":\n    {\"body\":\"inner\"}\n}\n", "several lines"),
    ] {
        let ended = site.rktmq("send --topic orders --input jsonl").feed(input).exits(1);
        assert!(!ended.says(cause).says("jq -c").stderr.contains(": not stored"));
    }
    assert!(site.bodies().is_empty());
}

#[test]
fn a_whole_input_is_one_message_byte_for_byte() {
    let (site, bytes) = (Site::new(), b"\xff\xfeone\r\n\0two\n");
    let send = |topic: &str| site.rktmq(&format!("send --input whole --topic {topic}"));
    assert!(!send("orders").feed(bytes).exits(0).stderr.contains("created"));
    assert_eq!(site.messages("orders")[0].body, bytes[..]);
    send("orders").feed(vec![0; Message::MAX_BODY_BYTES + 1]).exits(1).says("limit of 4 MiB");
    send("ordres")
        .feed("x")
        .exits(0)
        .says("topic ordres did not exist, so this send has created it");
}

#[test]
fn delays_reach_the_broker() {
    let site = Site::new();
    let rows = "{\"body\":\"x\"}\n{\"body\":\"x\",\"delay_level\":9}\n{\"body\":\"x\",\"delay_ms\":70000}\n";
    site.rktmq(&format!("{SEND} --input jsonl --delay 2m")).feed(rows).exits(0);
    site.rktmq(&format!("{SEND} --delay-level 18")).feed("x\n").exits(0);
    let sends = site.broker(0).sends();
    let first = |send: &rktmq_testkit::Frame| {
        send.fields.get("i").unwrap().split('\u{2}').next().unwrap().replace('\u{1}', "=")
    };
    let expected = ["TIMER_DELAY_MS=120000", "DELAY=9", "TIMER_DELAY_MS=70000", "DELAY=18"];
    assert_eq!(sends.iter().map(first).collect::<Vec<String>>(), expected);
}

#[test]
fn a_file_is_sent_and_a_missing_one_is_named() {
    let (site, file) = (Site::new(), tempfile::NamedTempFile::new().unwrap());
    std::fs::write(&file, "from a file\n").unwrap();
    let words = format!("send --topic orders {}", file.path().display());
    let ended = site.rktmq(&words).run().exits(0).says("1 stored");
    assert!(ended.stdout.starts_with("line 1: stored broker-a/0@0 "), "{ended:?}");
    assert_eq!(site.bodies(), ["from a file"]);
    drop(file);
    site.rktmq(&words).run().exits(1).says("cannot open /");
}
