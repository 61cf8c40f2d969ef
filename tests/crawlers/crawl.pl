# Prints the pages that a page links to, with LWP: perl crawl.pl URL
use strict;
use warnings;
use LWP::UserAgent;
use URI;

my $start = shift;
my $agent = LWP::UserAgent->new;
my $index = $agent->get($start);
die $index->status_line, "\n" unless $index->is_success;
for my $link ($index->content =~ /<a href="([^"]+)"/g) {
    print $agent->get(URI->new_abs($link, $start))->content, "\n";
}
