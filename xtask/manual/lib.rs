//! The manual's Rust code runs as doctests. List each page that has some.

#[cfg(doctest)]
mod pages {
    #[doc = include_str!("../../README.md")]
    struct Readme;
    #[doc = include_str!("../../docs/configuration.md")]
    struct Configuration;
    #[doc = include_str!("../../docs/consuming.md")]
    struct Consuming;
    #[doc = include_str!("../../docs/from-java.md")]
    struct FromJava;
    #[doc = include_str!("../../docs/guarantees.md")]
    struct Guarantees;
    #[doc = include_str!("../../docs/outbox.md")]
    struct Outbox;
    #[doc = include_str!("../../docs/pop.md")]
    struct Pop;
    #[doc = include_str!("../../docs/reference/testkit.md")]
    struct Testkit;
    #[doc = include_str!("../../docs/sending.md")]
    struct Sending;
    #[doc = include_str!("../../docs/services.md")]
    struct Services;
    #[doc = include_str!("../../docs/testing.md")]
    struct Testing;
    #[doc = include_str!("../../docs/transactions.md")]
    struct Transactions;
}
