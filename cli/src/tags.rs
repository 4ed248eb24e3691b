//! The `--tag` option of `read` and `consume`.

use anyhow::{Result, ensure};
use rktmq_producer::Filter;

/// A tag may hold a comma or a bar, but far more often that was meant as a list, which would match
/// nothing. An empty value is most likely an unset variable, and would match everything.
pub(crate) fn parse_tags(text: &str) -> Result<Filter> {
    ensure!(!text.trim().is_empty(), "give tags such as 'paid || shipped', or '*' for all");
    ensure!(
        text.contains("||") || !text.contains([',', '|']),
        "join tags as in 'paid || shipped'; if this is one tag, write '{text}||'"
    );
    let filter = Filter::tag_expression(text);
    filter.check()?;
    Ok(filter)
}
