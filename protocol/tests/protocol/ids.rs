//! Ids, handles, hashes and version numbers.

use std::collections::HashSet;

use rktmq_protocol::heartbeat::Subscription;
use rktmq_protocol::{DelayLevel, IdGenerator, OffsetId, OrderKey, RecallHandle, Version};

use crate::assert_refused;
use crate::decoders::damage;

/// The expected values are `Math.abs(key.hashCode() % n)` from OpenJDK 17.
#[test]
fn keys_pick_the_queues_that_java_picks() {
    let cases: [(OrderKey, [usize; 3]); 15] = [
        ("order-42".into(), [0, 5, 251_495]),
        ("订单-42".into(), [1, 0, 978_259]),
        ("😀 emoji".into(), [0, 7, 610_635]),
        // Its hash is the one that has no absolute value.
        ("polygenelubricants".into(), [2, 0, 477_207]),
        ("a rather long key that wraps many times".into(), [1, 7, 695_339]),
        ("42".into(), [0, 6, 1662]),
        (42.into(), [0, 2, 42]),
        ((-7).into(), [1, 7, 7]),
        (i32::MIN.into(), [2, 0, 477_207]),
        ((-7i64).into(), [0, 6, 6]),
        (u32::MAX.into(), [1, 1, 1]),
        (1_234_567_890_123_456_789i64.into(), [0, 1, 275_006]),
        (1_234_567_890_123_456_789u64.into(), [0, 1, 275_006]),
        (i64::MIN.into(), [2, 0, 477_207]),
        ((1u64 << 63).into(), [2, 0, 477_207]),
    ];
    for (key, expected) in cases {
        assert_eq!([3, 8, 1_000_003].map(|queues| key.index(queues)), expected, "{key:?}");
        assert_eq!(key.index(0), 0);
    }
}

/// A broker passes every message only if the expression is `*`; otherwise it goes by the hashes.
#[test]
fn a_tag_filter_is_the_one_that_java_builds() {
    let filter = Subscription::tags("orders", " TagA || 标签 ||", 1);
    assert!(filter.tags.iter().eq(["TagA", "标签"]));
    assert_eq!(filter.tag_hashes, [2_598_919, 857_175].into());
    for all in ["*", ""] {
        let filter = Subscription::tags("orders", all, 1);
        assert_eq!((&*filter.expression, filter.tags.len()), ("*", 0));
    }
    assert!(Subscription::tags("orders", "\u{3000}a", 1).tags.contains("\u{3000}a"));
}

#[test]
fn ids_are_unique_across_generators_threads_and_a_clock_that_stands_or_steps_back() {
    let (shared, other) = (IdGenerator::new(), IdGenerator::new());
    // More than the 16 bits of the counter's last part.
    let make = |ids: &IdGenerator| (0..70_000).map(|n| ids.next(-(n / 69_000))).collect::<Vec<_>>();
    let all: HashSet<_> = std::thread::scope(|scope| {
        let threads = [&shared, &shared, &other].map(|ids| scope.spawn(move || make(ids)));
        threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    });
    assert_eq!(all.len(), 210_000);
    for now_ms in [i64::MIN, 0, i64::MAX] {
        let id = shared.next(now_ms).to_string();
        assert!(id.len() == 32 && id.bytes().all(|b| b"0123456789ABCDEF".contains(&b)), "{id}");
    }
}

#[test]
fn an_id_holds_the_time_since_the_month_began_in_the_last_time_zone() {
    const DAY_MS: i64 = 86_400_000;
    let (ids, mut month_began) = (IdGenerator::new(), DAY_MS / 2);
    for year in 1970..2100 {
        let is_leap = year % 4 == 0 && (year % 100 != 0 || year % 400 == 0);
        for days in [31, 28 + i64::from(is_leap), 31, 30, 31, 30, 31, 31, 30, 31, 30, 31] {
            for since in (0..days).flat_map(|day| [day * DAY_MS, (day + 1) * DAY_MS - 1]) {
                let id = ids.next(month_began + since);
                assert_eq!(i64::from_str_radix(&id.as_str()[20..28], 16), Ok(since), "in {year}");
            }
            month_began += days * DAY_MS;
        }
    }
}

#[test]
fn offset_ids_hold_either_kind_of_address() {
    for (text, host, commit_log_offset) in [
        ("7F00000100002A9F00000000015DD4B0", "127.0.0.1:10911", 22_926_512),
        ("FD0000000000000000000000000000020000FFFF7FFFFFFFFFFFFFFF", "[fd00::2]:65535", i64::MAX),
    ] {
        let id = OffsetId { host: host.parse().unwrap(), commit_log_offset };
        assert_eq!((text.parse(), id.to_string()), (Ok(id), text.into()));
    }
    let (big_port, signed) =
        ("7F000001000100000000000000000000", "+F00000100002A9F0000000000000000");
    for bad in ["", "0", big_port, signed, &"é".repeat(16), &"0".repeat(1 << 20)] {
        assert_refused(bad.parse::<OffsetId>(), "not an offset id");
    }
}

#[test]
fn recall_handles_are_padded_url_safe_base64() {
    let text = "djEgb3JkZXJzIGJyb2tlci1hIDE4MDAwMDAwMDAwMDAgaWQ_Pj8=";
    let handle: RecallHandle = text.parse().unwrap();
    assert_eq!((handle.topic(), handle.broker()), ("orders", "broker-a"));
    assert_eq!(handle, RecallHandle::new("orders", "broker-a", 1_800_000_000_000, "id?>?"));
    // Nothing, no base64, "v1 a b c" and "v2 a b c d".
    for bad in ["", "城", "djEgYSBiIGM=", "djIgYSBiIGMgZA=="] {
        assert_refused(bad.parse::<RecallHandle>(), "invalid recall handle");
    }
    let rng = &mut fastrand::Rng::with_seed(1);
    for _ in 0..2000 {
        let damaged = String::from_utf8_lossy(&damage(rng, text.as_bytes())).into_owned();
        match damaged.parse::<RecallHandle>() {
            Ok(handle) => assert_eq!(handle.to_string(), damaged),
            Err(error) => assert_eq!(error.field(), "recall handle"),
        }
    }
}

/// The numbers are positions in Apache's `MQVersion`.
#[test]
fn versions_have_their_release_names() {
    let named = [(213, "4.0.0"), (407, "4.9.7"), (412, "5.0.0"), (515, "5.5.1"), (611, "5.9.9")];
    for (number, name) in named {
        assert_eq!(Version(number).to_string(), name);
    }
    let constants = [Version::V4_9_8, Version::V5_0_0, Version::V5_3_3];
    assert_eq!(constants.map(|version| version.to_string()), ["4.9.8", "5.0.0", "5.3.3"]);
    for number in [i32::MIN, 0, 211, 612, i32::MAX] {
        assert_eq!(Version(number).to_string(), format!("version number {number}"));
    }
}

#[test]
fn delay_levels_match_the_default_table() {
    let shown = (0..20).filter_map(|level| DelayLevel(level).default_duration()).map(|delay| {
        let units = [(3600, 'h'), (60, 'm'), (1, 's')];
        let (size, unit) = units.into_iter().find(|unit| delay.as_secs() % unit.0 == 0).unwrap();
        format!("{}{unit}", delay.as_secs() / size)
    });
    assert!(shown.eq("1s 5s 10s 30s 1m 2m 3m 4m 5m 6m 7m 8m 9m 10m 20m 30m 1h 2h".split(' ')));
}
