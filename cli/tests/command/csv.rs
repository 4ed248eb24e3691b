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
            clean.replace("c,\n", &format!("c,\n\u{feff}{header}\n")).into(),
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
    let input = b"body,flag,order_key,id\ncaf\xe9,,a,\nheld,,a,\n1,5,b,c,d\nx,1.5,,\n,1,,\nok,7,c,my-id\n\"open,1\nlost\n";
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

#[test]
fn a_row_whose_quotes_or_cells_break_the_format_is_refused_and_never_altered() {
    for (row, cause) in [
        (r#"paid,"{\"total\":\"19.99\"}""#, "backslash"),
        (r#"paid,"{\"a\":1,\"b\":2}""#, "backslash"),
        (r#"paid,"she said "yes" twice""#, "follows the closing quote"),
        (r#"paid,"quoted" and more"#, "follows the closing quote"),
        (r#""paid" ,text"#, "follows the closing quote"),
        (r#"paid, "quoted""#, "remove the space before it"),
        ("paid,one,two", "no heading"),
        ("paid", "1 of the header's 2 cells"),
    ] {
        let site = Site::new();
        let input = format!("tag,body\na,first\n{row}\nb,5\" disk\n");
        let ended = site.rktmq("send -t orders -i csv -o json").feed(input).exits(1);
        assert_eq!(ended.column("line"), ["2", "3", "4"], "{row}");
        assert!(ended.column("error")[1].contains(cause), "{row}: {ended:?}");
        let mut bodies = site.bodies();
        bodies.sort();
        assert_eq!(bodies, ["5\" disk", "first"], "{row}");
    }
}

#[test]
fn no_part_of_a_broken_cell_of_several_lines_is_sent() {
    let site = Site::new();
    let input = "body\n\"{\n \\\"a\\\": [\n 1\n ]\n}\"\nnext\n\"open\n\"swallowed\"\nlast\n";
    let ended = site.rktmq("send -t orders -i csv -o json").feed(input).exits(1);
    assert_eq!(ended.column("line"), ["2", "4", "5", "6", "7", "8", "10"]);
    assert!(ended.column("error")[5].contains("lines 8 to 9"), "{ended:?}");
    let mut bodies = site.bodies();
    bodies.sort();
    assert_eq!(bodies, ["last", "next"]);
}

#[test]
fn a_cell_loses_nothing_but_the_form_of_the_files_own_line_ending() {
    for (input, bodies) in [
        ("body\n\"a\r\nb\rc\"\r\n\" \"\n\"body\"\n", &["a\r\nb\rc", " ", "body"][..]),
        ("body\r\n\"a\r\nb\rc\"\r\n", &["a\nb\rc"]),
        ("\u{feff}\"body\"\none\n\u{feff}\"body\"\ntwo\n", &["one", "two"]),
    ] {
        let site = Site::new();
        site.rktmq(SEND).feed(input).exits(0);
        assert_eq!(site.bodies(), bodies);
    }
    for (input, cause) in [("body\nbody\n", "repeats the header"), ("body\nso,\n", "no heading")] {
        let ended = Site::new().rktmq(SEND).feed(input).exits(1);
        assert!(ended.column("error")[0].contains(cause), "{ended:?}");
    }
}

#[test]
fn a_whole_number_may_have_a_fraction_of_zero() {
    let site = Site::new();
    site.rktmq(SEND).feed("body,flag\na,1.0\nb,-7.00\n").exits(0);
    assert!(site.messages("orders").iter().map(|message| message.flag).eq([1, -7]));
    // This may be a thousand.
    let ended = site.rktmq(SEND).feed("body;flag\nc;1.000\n").exits(1);
    assert!(ended.column("error")[0].contains("flag: 1.000 is not a whole number"), "{ended:?}");
}

#[test]
fn a_nul_in_a_cell_is_named_as_the_cause() {
    let ended = Site::new().rktmq(SEND).feed("body\npadded\0\n").exits(1);
    assert!(ended.column("error")[0].contains("holds a NUL"), "{ended:?}");
}
