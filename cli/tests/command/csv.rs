//! What `send` makes of CSV.

use crate::support::Site;

const SEND: &str = "send --topic orders --input csv --order-key one --output json";
const READ: &str = "read --topic orders --output json";
const ROWS: [[&str; 4]; 4] = [
    ["body", "tag", "keys", "Region"],
    ["1,5; \"café\"", "paid", "a b", "杭州"],
    ["two\nlines", "", "c", ""],
    [" 🚀 ", "sent", "", "eu"],
];
const MESSAGES: [&str; 3] = [
    r#"{"body":" 🚀 ","order_key":"one","properties":{"Region":"eu"},"tag":"sent"}"#,
    r#"{"body":"1,5; \"café\"","keys":["a","b"],"order_key":"one","properties":{"Region":"杭州"},"tag":"paid"}"#,
    r#"{"body":"two\nlines","keys":["c"],"order_key":"one"}"#,
];

fn saved(delimiter: &str) -> String {
    let cell = |text: &str| match text.contains([',', ';', '"', '\n']) {
        true => format!("\"{}\"", text.replace('"', "\"\"")),
        false => text.into(),
    };
    ROWS.map(|row| row.map(cell).join(delimiter) + "\n").concat()
}

#[test]
fn saved_forms_give_the_same_messages() {
    let (clean, plain) = (saved(","), ["2", "3", "5"]);
    let utf16 = format!("\u{feff}{}", saved("\t").replace('\n', "\r\n"));
    let (header, _) = clean.split_once('\n').unwrap();
    let forms: [(&str, Vec<u8>, [&str; 3]); 11] = [
        ("clean", clean.clone().into(), plain),
        ("no final newline", clean.trim_end().into(), plain),
        ("CSV UTF-8", format!("\u{feff}{}", clean.replace('\n', "\r\n")).into(), plain),
        ("Macintosh", clean.replace('\n', "\r").into(), plain),
        ("semicolons", saved(";").into(), plain),
        ("Unicode text", utf16.encode_utf16().flat_map(u16::to_le_bytes).collect(), plain),
        ("sep=", format!("sep=|\r\n{}", saved("|")).into(), ["3", "4", "6"]),
        (
            "empty rows",
            format!("\n,,,\n{clean},,,\n\n").replace("州\n", "州\n\n").into(),
            ["4", "6", "8"],
        ),
        ("empty columns", clean.replace("n\n", "n,,\n").replace("u\n", "u,,\n").into(), plain),
        ("typed headings", clean.replace("body,tag,keys", " Body,TAG ,Key").into(), plain),
        (
            "joined files",
            clean.replace("c,\n", &format!("c\n\u{feff}{header}\n")).into(),
            ["2", "3", "6"],
        ),
    ];
    for (form, input, lines) in forms {
        let site = Site::new();
        assert_eq!(site.rktmq(SEND).feed(input).exits(0).column("line"), lines, "{form}");
        assert_eq!(site.rktmq(READ).run().contents(), MESSAGES, "{form}");
    }
}

#[test]
fn a_bad_header_is_one_error_and_nothing_is_sent() {
    let site = Site::new();
    for (input, cause) in [
        (&b"Orders of March\nbody\nx\n"[..], "line 1 should be a header with a column named body"),
        (b"body,tag,Tags\nx,y,z\n", "two columns for \"Tags\""),
        (b"body,\"unit\nprice\"\nhello,5\n", "has a line break"),
        (b"body,DELAY\nx,1\n", "reserves this name"),
        (b"b\0o\0d\0y\0\n\0", "not UTF-8"),
    ] {
        site.rktmq(SEND).feed(input).exits(1).says(cause).says("0 stored");
    }
    site.rktmq(SEND).feed("\n").exits(0).says("0 stored");
}

#[test]
fn a_bad_row_is_reported_with_its_line_and_stops_only_its_key() {
    let site = Site::new();
    let input = b"body,flag,order_key,id\ncaf\xe9,,a\nheld,,a\n1,5,b,c,d\nx,1.5\n,1\nok,7,c,my-id\n\"open,1\nlost\n";
    let ended = site.rktmq("send --topic orders --input csv --output json").feed(input).exits(1);
    assert_eq!(ended.column("line"), ["2", "3", "4", "5", "6", "7", "8"]);
    let causes = [
        "not UTF-8",
        "an earlier line",
        "no heading",
        "whole number",
        "needs body",
        "null",
        "never closed",
    ];
    for (error, cause) in ended.column("error").iter().zip(causes) {
        assert!(error.contains(cause), "{error} lacks {cause}");
    }
    let [stored] = &site.messages("orders")[..] else { panic!("{:?}", site.bodies()) };
    assert_eq!((stored.id(), stored.flag), ("my-id", 7));
}

#[test]
fn a_quote_that_is_left_open_ends_an_endless_input() {
    let site = Site::new();
    let input = format!("body\nfirst\n\"{}", "more\n".repeat(2 << 20));
    site.rktmq(SEND).feed(input).exits(1).says("limit of 9 MiB").says("line 3 and any after it");
    assert_eq!(site.bodies(), ["first"]);
}

#[test]
fn a_space_after_each_delimiter_is_no_part_of_a_cell() {
    let site = Site::new();
    let input = "region, body, shop\neu, paid, north\neu, \"quoted\", south\n";
    let ended = site.rktmq(SEND).feed(input).exits(1);
    assert!(ended.column("error")[1].contains("remove the space before it"));
    let [stored] = &site.messages("orders")[..] else { panic!("{:?}", site.bodies()) };
    assert_eq!((&stored.body[..], stored.properties().get("shop")), (&b"paid"[..], Some("north")));
}
