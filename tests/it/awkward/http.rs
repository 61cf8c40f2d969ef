//! Sites that bend HTTP.

use super::{Expected, compare, row};
use crate::support::Site;

#[tokio::test]
#[ignore = "needs curl"]
async fn sites_that_bend_http_lose_no_page() {
    compare([row("a plain site", Expected::Page, async || Site::https("").await.url("/").into())])
        .await;
}
