//! One suite for the testkit and for real servers, so that the two cannot drift apart.
//!
//! A test is an `async fn(Site) -> Result<()>`, listed with the servers that it applies to.
//! `cargo test` runs `NAME::testkit_v4`, `testkit_v5` and `testkit_proxy`. `cargo xtask interop`
//! runs `NAME::real_v4`, `real_v5` and `real_proxy`, where the official Java client does the reading.
//! The list may also name `dledger`, `controller`, `v492` and `v452`, which only real servers run.

/// Declares tests for the testkit and for real servers: `conformance!(Open [v4 v5 proxy] a, b)`.
macro_rules! conformance {
    ($profile:ident $servers:tt $($test:ident),+ $(,)?) => {$(
        mod $test {
            cases!(testkit $profile $test $servers);
            cases!(real $profile $test $servers);
        }
    )+};
}

/// As `conformance!`, for tests that need Java or something that the testkit does not imitate.
macro_rules! real_only {
    ($profile:ident $servers:tt $($test:ident),+ $(,)?) => {$(
        mod $test {
            cases!(real $profile $test $servers);
        }
    )+};
}

macro_rules! cases {
    ($kind:ident $profile:ident $test:ident [$($server:ident)+]) => {
        $(cases!($kind $server: $profile $test);)+
    };
    (testkit v4: $($rest:ident)+) => { cases!(@ testkit_v4 testkit V4 $($rest)+); };
    (testkit v5: $($rest:ident)+) => { cases!(@ testkit_v5 testkit V5 $($rest)+); };
    (testkit proxy: $($rest:ident)+) => { cases!(@ testkit_proxy testkit Proxy $($rest)+); };
    (testkit $only_real:ident: $($rest:ident)+) => {};
    (real v4: $($rest:ident)+) => { cases!(@real real_v4 V4 $($rest)+); };
    (real v5: $($rest:ident)+) => { cases!(@real real_v5 V5 $($rest)+); };
    (real proxy: $($rest:ident)+) => { cases!(@real real_proxy Proxy $($rest)+); };
    (real dledger: $($rest:ident)+) => { cases!(@real real_dledger Dledger $($rest)+); };
    (real controller: $($rest:ident)+) => { cases!(@real real_controller Controller $($rest)+); };
    (real v492: $($rest:ident)+) => { cases!(@real real_492 V492 $($rest)+); };
    (real v452: $($rest:ident)+) => { cases!(@real real_452 V452 $($rest)+); };
    (@real $name:ident $($rest:ident)+) => {
        cases!(@ #[ignore = "needs real servers: run `cargo xtask interop`"] $name real $($rest)+);
    };
    (@ $(#[$ignore:meta])? $name:ident $kind:ident $server:ident $profile:ident $test:ident) => {
        #[tokio::test]
        $(#[$ignore])?
        async fn $name() -> anyhow::Result<()> {
            use crate::support::{Profile, Site};
            super::$test(Site::$kind(xtask::Deployment::$server, Profile::$profile).await?).await
        }
    };
}

mod access;
mod admin;
mod batching;
mod consumer_faults;
mod consumer_operations;
mod consuming;
mod content;
mod delays;
mod group_rules;
mod groups;
mod mixed_groups;
mod operator_faults;
mod order;
mod outages;
mod pacing;
mod pop;
mod proxy;
mod replies;
mod sends;
mod servers;
mod support;
mod topics;
mod trace;
mod transaction_log;
mod transactions;
mod workers;
