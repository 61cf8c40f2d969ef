// Prints the pages that a page links to: go run crawl.go [-direct] URL
package main

import (
	"flag"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/url"
	"regexp"
)

func main() {
	direct := flag.Bool("direct", false, "use a transport that knows no proxy")
	flag.Parse()
	if *direct {
		http.DefaultClient.Transport = &http.Transport{}
	}
	start := must(url.Parse(flag.Arg(0)))
	for _, link := range regexp.MustCompile(`<a href="([^"]+)"`).FindAllStringSubmatch(get(start), -1) {
		fmt.Println(get(must(start.Parse(link[1]))))
	}
}

func get(page *url.URL) string {
	response := must(http.Get(page.String()))
	defer response.Body.Close()
	return string(must(io.ReadAll(response.Body)))
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}
