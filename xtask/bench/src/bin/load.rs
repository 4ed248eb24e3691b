//! Sends with rktmq and the system allocator; see `load --help`.

fn main() -> anyhow::Result<()> {
    bench::load::main(|| None)
}
