<?php
// Prints the pages that a site's first page links to: php crawl.php curl|streams URL

function with_curl(string $url): string
{
    $curl = curl_init($url);
    curl_setopt($curl, CURLOPT_RETURNTRANSFER, true);
    return curl_exec($curl) ?: throw new RuntimeException(curl_error($curl));
}

function with_streams(string $url): string
{
    return file_get_contents($url, context: stream_context_create(['http' => ['ignore_errors' => true]]));
}

[, $library, $start] = $argv;
$get = "with_$library";
preg_match_all('/<a href="\/([^"]+)"/', $get($start), $links);
foreach ($links[1] as $link) {
    echo $get($start . $link), "\n";
}
